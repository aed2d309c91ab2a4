package fabric

// A host that has no agent is at fault only if other hosts get no answer from it either. Otherwise the problem
// may lie with the launcher or the coordinator, and the host is only not tested.

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
)

// machineName leaves out the user that a name may have for ssh.
func (h *node) machineName() string { return h.name[strings.IndexByte(h.name, '@')+1:] }

func (r *model) lostHosts() (lost []*node) {
	for _, name := range r.Hosts {
		if h := r.hosts[name]; h.lost != nil {
			lost = append(lost, h)
		}
	}
	return lost
}

func (r *run) askAboutLostHosts(ctx context.Context) {
	const mostWitnesses = 3
	lost, present := slices.DeleteFunc(r.lostHosts(), func(h *node) bool { return h.isAskedAbout }), r.presentHosts()
	if len(lost) == 0 || len(present) == 0 {
		return
	}
	r.Progress("looking for the hosts that have no agent", 0, 0)
	reach := func(from, to *node) agent.Reachability {
		answer, _ := r.cluster.Reach(ctx, from.name, to.machineName()) // A witness that fails has no say.
		return answer
	}
	// A witness must get an answer from a host that is known to be up. A firewall may keep all hosts from answering each other.
	var witnesses []*node
	for i := range min(mostWitnesses, len(present)) {
		witnesses = append(witnesses, present[i*len(present)/min(mostWitnesses, len(present))])
	}
	isValid := make([]bool, len(witnesses))
	eachHost(witnesses, func(i int, w *node) { isValid[i] = reach(w, witnesses[(i+1)%len(witnesses)]) == agent.Answers })
	eachHost(lost, func(_ int, h *node) {
		answers := make([]agent.Reachability, len(witnesses))
		eachHost(witnesses, func(i int, w *node) {
			if isValid[i] {
				answers[i] = reach(w, h)
			}
		})
		h.isAskedAbout = true
		h.isSilent = ctx.Err() == nil && slices.Contains(answers, agent.Silent) && !slices.Contains(answers, agent.Answers)
	})
}

func (r *model) findLostHosts() {
	alike := make(map[string][]located)
	for _, h := range r.lostHosts() {
		cure := finding.NewCure(h.name, "Check that the launcher can run this there without a password", "hostname")
		f := finding.New(finding.NotTested, []string{h.name}, cure,
			fmt.Sprintf("%s could not be tested: %s.", h.name, strings.TrimSuffix(h.lost.Reason, ".")))
		if heard, isKnown := r.lastHeard[h.name]; isKnown {
			f.Time, f.Text = reportTime(heard), fmt.Sprintf("%s It last answered under load at %s.", f.Text, timeInWords(heard))
		}
		switch {
		case h.isSilent:
			f.Cause, f.Severity, f.Text = finding.Unreachable, finding.Error, f.Text+" Other hosts get no answer from it either."
			f.Cure = finding.NewCure(finding.Here, "Check that the host is up, and that its management network works",
				"ping -c 1 %s", h.machineName())
		case h.version != "":
			f.Cure = finding.NewCure(h.name, "Look for what has ended the agent or its connection", "sudo dmesg | tail")
		case h.lost.NeedsProgram:
			f.Cure = doctor.InstallCure(h.name)
		}
		key := string(f.Cause) + strings.ReplaceAll(h.lost.Reason, h.machineName(), "")
		alike[key] = append(alike[key], located{Finding: f, endpoints: h.endpoints})
	}
	for _, key := range slices.Sorted(maps.Keys(alike)) {
		r.findAlike(alike[key], len(r.Hosts))
	}
}
