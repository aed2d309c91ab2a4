package fabric

// Each NIC is tested with its nearest GPU, and each GPU with its nearest NIC, inside their own host. No partner takes part, so a slow figure is that host's.

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/rpc"
)

// testedNICs returns the endpoints that are NICs and have a rail to be tested in.
func (h *node) testedNICs() (ports []host.Endpoint) {
	for _, e := range h.endpoints {
		if e.Kind == host.NIC && e.isUp() {
			ports = append(ports, e.Endpoint)
		}
	}
	return ports
}

// testGPUs leaves them out of a quick run, unless the loads need them.
func (r *run) testGPUs(ctx context.Context) {
	hosts := slices.DeleteFunc(r.presentHosts(), func(h *node) bool { return h.GPUs == 0 || h.testedNICs() == nil })
	if r.SkipsGPUs || r.IsQuick && !r.LoadsGPUs {
		for _, h := range hosts {
			h.inside = &doctor.Loopback{LeftOut: []finding.LeftOut{{Port: "the GPUs", Reason: "--quick and --no-gpu leave them out"}}}
		}
		return
	}
	if len(hosts) == 0 || ctx.Err() != nil {
		return
	}
	r.Progress("testing each NIC with its nearest GPU", 0, 0)
	failures, turns := make([]error, len(hosts)), make(map[*kernel]*sync.Mutex)
	for _, h := range hosts {
		turns[h.kernel] = new(sync.Mutex)
	}
	eachHost(hosts, func(i int, h *node) {
		turns[h.kernel].Lock() // Containers on one machine may share their GPUs.
		defer turns[h.kernel].Unlock()
		plan := doctor.LoopbackPlan{Name: h.name, Device: r.Device, Endpoints: h.testedNICs(), WithGPUs: true, IsNearestOnly: true}
		h.inside, failures[i] = r.cluster.TestLoopback(ctx, plan)
	})
	for i, h := range hosts {
		if err := failures[i]; err != nil && ctx.Err() == nil && !r.noteLoss(err) {
			h.lost = &rpc.LostError{Server: h.name, Reason: "it cannot test its GPUs: " + err.Error()}
		}
	}
	r.addGPUFindings(hosts)
	r.findMissingGPUs()
	r.findMissingLibraries(hosts)
}

func (r *model) addGPUFindings(hosts []*node) {
	var order []string
	alike := make(map[string][]located)
	for _, h := range hosts {
		if h.inside == nil {
			continue
		}
		for _, f := range h.inside.Findings {
			l := located{Finding: f}
			l.endpoints = slices.DeleteFunc(slices.Clone(h.endpoints), func(e *endpoint) bool {
				// A faulty GPU is no fault of the rail, but it spoils the loads that use its memory.
				return !r.LoadsGPUs || !f.IsError() || !slices.Contains(f.Devices, e.Device) && !slices.Contains(f.Devices, e.withGPU().GPU)
			})
			key := string(f.Cause) + string(f.Level()) + f.Cure.Note
			if alike[key] == nil {
				order = append(order, key)
			}
			alike[key] = append(alike[key], l)
		}
	}
	for _, key := range order {
		r.findAlike(alike[key], len(hosts))
	}
}

// findMissingGPUs is for a GPU that has fallen off the bus. Its NIC would pass with another GPU.
// A host that has half of the usual number, or fewer, may be of another kind, and gets only a warning.
func (r *model) findMissingGPUs() {
	present := r.presentHosts()
	common, count := commonest(present, func(h *node) int { return h.GPUs })
	if 2*count <= len(present) {
		common = 0
	}
	var alike []located
	for _, h := range present {
		if usual := max(common, r.earlierGPUs(h)); h.GPUs < usual {
			cure := finding.NewCure(h.name, "Look for a GPU that has fallen off the bus", "sudo dmesg | grep -iE 'xid|amdgpu'")
			text := fmt.Sprintf("%s has %s on its PCI bus, and most hosts have %d.", h.name, finding.Count(h.GPUs, "GPU"), usual)
			f := finding.New(finding.Differs, []string{h.name}, cure, text)
			f.Devices = []string{anyGPU}
			if 2*h.GPUs > usual {
				r.findings = append(r.findings, located{Finding: f.As(finding.Error)})
			} else {
				alike = append(alike, located{Finding: f})
			}
		}
	}
	r.findAlike(alike, len(present))
}

// earlierGPUs returns how many GPUs other hosts had in the retested report, if this host lacked some. A retest has too few hosts to show that.
func (r *model) earlierGPUs(h *node) (most int) {
	if r.Retested != nil && slices.ContainsFunc(r.Retested.Findings, func(f finding.Finding) bool { return isMissingGPU(f) && slices.Contains(f.Hosts, h.name) }) {
		for _, other := range r.Retested.Hosts {
			most = max(most, other.GPUs)
		}
	}
	return most
}

// anyGPU takes the place of an address in a finding about a GPU that is missing.
const anyGPU = "GPU"

func isMissingGPU(f finding.Finding) bool { return slices.Contains(f.Devices, anyGPU) }

// findMissingLibraries keeps a host from passing without its GPUs, if other hosts have the library for theirs.
func (r *model) findMissingLibraries(hosts []*node) {
	if !slices.ContainsFunc(hosts, func(h *node) bool { return h.triedGPUs() > 0 }) {
		return
	}
	var alike []located
	for _, h := range hosts {
		if h.inside != nil && h.inside.NoLibrary != "" {
			cure := finding.NewCure(h.name, "Install the GPU's driver, or give --no-gpu", "ldconfig -p | grep -E 'libcuda|libamdhip64'")
			text := fmt.Sprintf("The GPUs of %s were not tested, although those of other hosts were: %s.", h.name, h.inside.NoLibrary)
			alike = append(alike, located{Finding: finding.New(finding.NotTested, []string{h.name}, cure, text)})
		}
	}
	r.findAlike(alike, len(hosts))
}

func (h *node) triedGPUs() int {
	tried := make(map[string]bool)
	if h.inside != nil {
		for _, c := range h.inside.Cells {
			tried[c.GPU] = true
		}
	}
	delete(tried, "")
	return len(tried)
}

// withGPU returns the cell of the endpoint's NIC with its nearest GPU. It is zero if there is none.
func (e *endpoint) withGPU() doctor.Cell { return e.cell(true) }

func (e *endpoint) cell(isGPU bool) doctor.Cell {
	if inside := e.host.inside; inside != nil {
		isWanted := func(c doctor.Cell) bool { return c.NIC == e.Device && (isGPU && c.IsNearest || !isGPU && c.GPU == "") }
		if i := slices.IndexFunc(inside.Cells, isWanted); i >= 0 {
			return inside.Cells[i]
		}
	}
	return doctor.Cell{}
}
