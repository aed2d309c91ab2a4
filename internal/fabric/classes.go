package fabric

// Speed is measured in one traffic class. Each further class gets a survey of its own, in a fork of the model, so that
// its faults are traced in the same way as any others.

import (
	"context"
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/host"
)

// fork returns a run that has the same hosts and no results, and that measures no speed.
func (r *run) fork(sweepName string) *run {
	m := newModel(Options{Hosts: r.Hosts, Args: r.Args, IsQuick: r.IsQuick, Parallel: r.Parallel, Topology: r.Topology, Progress: r.Progress})
	m.hosts, m.clock, m.isSurveyOnly, m.sweepName = r.hosts, r.clock, true, sweepName
	return &run{model: m, cluster: r.cluster}
}

// copyRail adds a rail of the original run to a fork, with the endpoints that are up and are not at fault.
func (r *model) copyRail(original *rail, class host.PlannedClass) *rail {
	rail := r.newRail(original.name, original.network)
	rail.class, rail.isCable = class, original.isCable
	rail.latestPass.Store(original.latestPass.Load())
	for _, e := range original.endpoints {
		if e.isUp() && e.group == nil && !e.isOnBadLink {
			own := &endpoint{Candidate: e.Candidate, id: len(r.endpoints), host: e.host, server: e.server, origin: e, lastPass: e.lastPass}
			own.leaf = e.leaf
			r.endpoints = append(r.endpoints, own)
			rail.add(own)
		}
	}
	return rail
}

func (p pair) origin() pair { return pair{p[0].origin, p[1].origin} }

// handBack gives the original rail the incidents of a copy.
func (r *rail) handBack(incidents []incident) {
	for _, i := range incidents {
		i.pair = i.origin()
		i.pair[0].rail.incidents = append(i.pair[0].rail.incidents, i)
	}
	for _, e := range r.endpoints {
		e.origin.lastPass = e.lastPass
		e.origin.rail.latestPass.Store(r.latestPass.Load())
	}
}

// testOtherClasses leaves out the ends of a bad link, which would fail again and hide nothing new.
func (r *run) testOtherClasses(ctx context.Context) {
	for p := range r.blamedLinks {
		p[0].isOnBadLink, p[1].isOnBadLink = true, true
	}
	for turn := range host.MaxClasses {
		fork := r.fork("")
		for _, rail := range r.testableRails() {
			isStillBroken := func(res *result) bool { return res.isOpen() && res.isBroken() }
			if turn < len(rail.otherClasses) && !slices.ContainsFunc(rail.results, isStillBroken) {
				class := rail.otherClasses[turn]
				fork.copyRail(rail, class)
				fork.sweepName = fmt.Sprint("testing pairs in ", class)
			}
		}
		if fork.rails == nil || ctx.Err() != nil {
			return
		}
		fork.testRails(ctx)
		r.mergeClass(ctx, fork.model)
	}
}

// mergeClass takes over the findings of a fork.
func (r *run) mergeClass(ctx context.Context, fork *model) {
	r.classes, r.checks = append(r.classes, fork), append(r.checks, fork.checks...)
	for _, rail := range fork.testableRails() {
		fork.findUnresolved(rail)
		if !rail.class.IsOptional && ctx.Err() == nil {
			fork.findUntestedPairs(rail)
			fork.findThinSamples(rail)
		}
		rail.handBack(fork.unexplainedIncidents(rail))
	}
	for _, f := range fork.findings {
		if class := f.rail.class; !f.IsError() || !r.failsInMainClass(ctx, f.evidence) {
			f.Finding = doctor.InClass(f.Finding, class.Class)
			if class.IsOptional {
				f.Finding = doctor.InOptionalClass(f.Finding, class.Class)
			} else if class.Kind == "" {
				f.Text += " This was found in the default class."
			}
		} else {
			f.TOS, f.SL = nil, nil
		}
		for i, e := range f.endpoints {
			f.endpoints[i] = e.origin
		}
		r.findings = append(r.findings, f)
	}
}

// failsInMainClass tells a fault of one class from a fault of all classes that began while that class was being tested.
// The pair belongs to a fork, and may be zero.
func (r *run) failsInMainClass(ctx context.Context, p pair) bool {
	if p[0] == nil || !p.isUp() {
		return false
	}
	m := r.measure(ctx, p.origin(), r.retestEffort(p))
	return m.untested == nil && (failureOf(m.directions) != "" || isFlawed(m.directions))
}

// classFailures says what has gone wrong with each direction in the further classes that are not optional.
func (r *model) classFailures() map[pair]string {
	failures := make(map[pair]string)
	for _, fork := range r.classes {
		for _, res := range fork.results {
			for i, direction := range res.directions {
				if class := res.pair[0].rail.class; !class.IsOptional && direction.problem() != "" {
					failures[pair{res.pair[i].origin, res.pair[1-i].origin}] = fmt.Sprintf("in %v: %s", class, direction.problem())
				}
			}
		}
	}
	return failures
}
