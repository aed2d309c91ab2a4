package doctor

// The doctor's command checks a link once for each traffic class. Between InfiniBand ports that have no IP address,
// it does so for each port. This file runs those checks, and makes one report of them.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/rpc"
)

// Link checks the link from this host to a target. near is an agent on this host, which the caller closes afterwards.
// far is an agent on the target's host, or nil if a listener is to be found. The error is the cause of ctx, or says that an agent is lost.
func Link(ctx context.Context, near, far rpc.Caller, target Target) (*Report, error) {
	l := &linkCheck{near: near, far: far, target: target}
	first, err := l.checkOnce(ctx, "", nil)
	if err != nil {
		return nil, err
	}
	if first.here.LIDPorts == nil {
		err = l.checkEachClass(ctx, first)
	}
	for ports, i := first.here.LIDPorts, 0; i < len(ports); i++ {
		c, err := l.checkOnce(ctx, ports[i], nil)
		if err == nil && c.there == nil && errors.Is(c.failure, unix.ENXIO) {
			cure := finding.NewCure(finding.BothHosts, "If the hosts differ on purpose, choose a port with --device", "krpingd devices")
			l.found.Add(finding.New(finding.NotTested, nil, cure, fmt.Sprintf("A port has no partner: %v.", c.failure)))
			continue
		}
		if err == nil {
			err = l.checkEachClass(ctx, c)
		}
		if err != nil {
			return nil, err
		}
		if c.agents[back] == nil { // There is no listener for the other ports either.
			break
		}
		ports = append(ports, c.farPortsBeyond(ports)...)
	}
	l.found.Add(first.classesThatDoNotApply()...)
	return newReport(l.found, l.checks, l.coverage), err
}

// farPortsBeyond returns the far host's live ports that are not in the list. On this host they are down, or missing.
func (r *results) farPortsBeyond(ports []string) []string {
	const mostPorts = 64 // A listener may say anything.
	if r.there == nil || r.here.Host.Named != "" || r.here.PortCount == 1 && r.there.PortCount == 1 {
		return nil
	}
	more := slices.DeleteFunc(slices.Clone(r.there.LivePorts), func(port string) bool { return slices.Contains(ports, port) })
	return more[:min(len(more), max(mostPorts-len(ports), 0))]
}

// WithoutFarEnd returns the report of a link whose far end could not be started, or was lost.
func WithoutFarEnd(lost *rpc.LostError) *Report {
	cure := finding.NewCure(finding.Here, "It must work without a password. If the link itself is dead, give another address with --via",
		"ssh %s true", lost.Server)
	if lost.NeedsProgram {
		cure = InstallCure(lost.Server)
	}
	text := fmt.Sprintf("The link to %s could not be tested: %s.", lost.Server, strings.TrimSuffix(lost.Reason, "."))
	return newReport(finding.List{finding.New(finding.NotTested, []string{lost.Server}, cure, text)}, nil, finding.Coverage{})
}

// InstallCure is for a host that lacks this build of krpingd, and cannot take a copy.
func InstallCure(name string) finding.Cure {
	return finding.NewCure(name, "Install the same release of krpingd there. It then needs no copy", "krpingd --version")
}

type linkCheck struct {
	near, far rpc.Caller
	target    Target

	found    finding.List
	checks   []string
	coverage finding.Coverage
}

const (
	// Two hosts that check each other at once on roce0 each hold the UDP port that the other's listener needs.
	// So a check that finds the port taken lets go, and tries again after a random pause, for up to portWait.
	portWait, portPause = 6 * time.Second, 500 * time.Millisecond
)

// checkOnce checks the first of classes. If classes is nil, it plans them from what the two hosts are set up to use.
func (l *linkCheck) checkOnce(ctx context.Context, lidPort string, classes []host.PlannedClass) (*check, error) {
	for start := time.Now(); ; {
		c := &check{results: results{target: l.target, lidPort: lidPort, classes: classes}, agents: [2]*remote{out: {caller: l.near}}}
		if l.far != nil {
			c.agents[back], c.isInCluster = &remote{caller: l.far}, true
		}
		limited, cancel := context.WithTimeoutCause(ctx, checkLimit, errOutOfTime)
		c.failure = c.findAndExamine(limited)
		cancel()
		if err := closeLinks(ctx, c.agents); err != nil {
			return nil, err
		}
		if !errors.Is(c.failure, unix.EADDRINUSE) || time.Since(start) > portWait {
			return c, nil
		}
		if err := timeout.Sleep(ctx, timeout.Jitter(portPause)); err != nil {
			return nil, err
		}
	}
}

// checkEachClass takes the check of the first class. It goes on for as long as every error is that of one class alone.
func (l *linkCheck) checkEachClass(ctx context.Context, c *check) (err error) {
	endsTheCheck := func(f finding.Finding) bool { return f.Level() != finding.Warning && f.TOS == nil && f.SL == nil }
	for classes, isFirst := c.plannedClasses(), true; ; isFirst = false {
		report := c.diagnose()
		l.add(c, report, isFirst)
		classes = classes[1:]
		if len(classes) == 0 || slices.ContainsFunc(report.Findings, endsTheCheck) {
			return nil
		}
		if c, err = l.checkOnce(ctx, c.lidPort, classes); err != nil {
			return err
		}
	}
}

func (l *linkCheck) add(c *check, report *Report, isFirst bool) {
	class := c.class()
	for _, f := range report.Findings {
		if class.IsOptional && f.Level() == finding.Gap {
			l.checks = append(l.checks, fmt.Sprintf("%v was not tested: %s", class.Class, f.Text))
			return
		}
		if f.IsError() && class.Kind == "" { // The default class has the fault too, so it is not the fault of one class.
			l.found = slices.DeleteFunc(l.found, func(earlier finding.Finding) bool {
				return earlier.Cause == f.Cause && (earlier.TOS != nil || earlier.SL != nil)
			})
		}
		l.found.Add(f)
	}
	for _, line := range report.Checks {
		if !slices.Contains(l.checks, line) {
			l.checks = append(l.checks, line)
		}
	}
	own, all := report.Coverage, &l.coverage
	if own.Ports == 0 {
		return
	}
	if !slices.ContainsFunc(all.Classes, func(known finding.CoveredClass) bool { return known.Name == own.Classes[0].Name }) {
		all.Classes = append(all.Classes, own.Classes...)
	}
	switch {
	case all.Ports == 0:
		all.FlowsPerPair, all.SmallestLossRate = own.FlowsPerPair, own.SmallestLossRate
	case class.IsOptional:
	case own.SmallestLossRate == 0 || all.SmallestLossRate == 0:
		all.FlowsPerPair, all.SmallestLossRate = min(all.FlowsPerPair, own.FlowsPerPair), 0
	default:
		all.FlowsPerPair, all.SmallestLossRate = min(all.FlowsPerPair, own.FlowsPerPair), max(all.SmallestLossRate, own.SmallestLossRate)
	}
	if isFirst {
		all.Ports += own.Ports
	}
}

// classesThatDoNotApply has a finding for each class that the user has named, and that the link's transport does not have.
func (r *results) classesThatDoNotApply() (found finding.List) {
	kind := host.KindOfClass(r.here.Transport)
	if r.here.LIDPorts != nil {
		kind = host.SL
	} else if r.here.Device == "" {
		return nil
	}
	for _, class := range r.target.Classes {
		if class.Kind != kind {
			found = append(found, ClassNotTested(class, []string{r.here.Host.Name}))
		}
	}
	return found
}
