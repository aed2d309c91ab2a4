package fabric

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A node is one host of the user's list.
type node struct {
	name, version string
	// index is its place in the user's list.
	index int
	Description
	kernel    *kernel
	endpoints []*endpoint
	// inside is nil unless it has GPUs, and they have had their turn.
	inside *doctor.Loopback
	// lost is set if it has no agent, and aliasOf if an earlier name in the list has led to the same host.
	lost       *rpc.LostError
	aliasOf    *node
	hasArrived bool
	// isSilent says that it is lost, and gives other hosts no answer either.
	isSilent bool
	// isAskedAbout says that other hosts have tried to reach it.
	isAskedAbout bool
}

// A kernel is a machine, whose CPUs its hosts share.
type kernel struct {
	cpus   int
	stacks map[string]*node
}

// stragglerPause is how long the first sweep waits after the last arrival, once most hosts are there.
const stragglerPause = 1500 * time.Millisecond

// gather returns the hosts that have arrived and can be tested, in the user's order.
func (r *run) gather(ctx context.Context, isFirst bool) []*node {
	var arrived []*node
	for r.awaited > 0 && ctx.Err() == nil {
		r.Progress("starting agents", len(r.Hosts)-r.awaited, len(r.Hosts))
		var enough <-chan time.Time
		if isFirst && len(arrived) > max(len(r.Hosts)/2, 1) {
			enough = time.After(stragglerPause)
		}
		select {
		case <-r.halfTime(ctx):
			r.giveUpOnStragglers()
		case a := <-r.cluster.Arrivals():
			r.awaited--
			h := r.hosts[a.Host]
			h.version, h.Description, h.hasArrived = a.Version, a.Description, true
			if a.Err == nil {
				arrived = append(arrived, h)
			} else if !r.noteLoss(a.Err) {
				h.lost = &rpc.LostError{Server: h.name, Reason: "it cannot describe itself: " + a.Err.Error()}
			}
			continue
		case <-enough:
			isFirst = len(pairSubnets(arrived)) == 0
			if !isFirst { // Cables can be told from rails only once every host is known.
				continue
			}
		case <-ctx.Done():
		}
		break
	}
	slices.SortFunc(arrived, func(a, b *node) int { return a.index - b.index })
	for _, h := range arrived {
		r.findKernel(h)
	}
	return slices.DeleteFunc(arrived, func(h *node) bool { return h.aliasOf != nil })
}

// halfTime comes when half of the time to the deadline has passed. It never comes unless most hosts have arrived.
func (r *model) halfTime(ctx context.Context) <-chan time.Time {
	deadline, isSet := ctx.Deadline()
	if !isSet || 2*r.awaited >= len(r.Hosts) {
		return nil
	}
	return time.After(time.Until(r.Started.Add(deadline.Sub(r.Started) / 2)))
}

// giveUpOnStragglers leaves the other hosts the time to finish their test.
func (r *model) giveUpOnStragglers() {
	for _, h := range r.hosts {
		if !h.hasArrived {
			h.lost = &rpc.LostError{Server: h.name, Reason: "it had no agent when half of the time to the deadline had passed"}
		}
	}
	r.awaited = 0
}

func (r *model) findKernel(h *node) {
	id := cmp.Or(h.Kernel, h.name)
	if r.kernels[id] == nil {
		r.kernels[id] = &kernel{stacks: make(map[string]*node)}
	}
	h.kernel = r.kernels[id]
	h.kernel.cpus = max(h.kernel.cpus, h.CPUs, 1)
	if first := h.kernel.stacks[h.Stack]; first != nil && h.Stack != "" {
		h.aliasOf = first
		return
	}
	h.kernel.stacks[h.Stack] = h
}

func isLoss(err error) bool {
	_, isLost := errors.AsType[*rpc.LostError](err)
	return isLost
}

// noteLoss reports whether err is the loss of a host.
func (r *model) noteLoss(err error) bool {
	lost, isLost := errors.AsType[*rpc.LostError](err)
	if isLost {
		r.hosts[lost.Server].lost = lost
	}
	return isLost
}

// serve starts the server of each endpoint that has somebody to be tested with.
func (r *run) serve(ctx context.Context) {
	var starting sync.WaitGroup
	failures := make([]error, len(r.endpoints))
	for _, rail := range r.rails {
		for _, e := range rail.endpoints {
			if !e.isServing() && !e.IsUnusable && e.host.lost == nil && rail.isTestable() {
				starting.Go(func() { e.server, failures[e.id] = r.cluster.Serve(ctx, e.host.name, e.Endpoint) })
			}
		}
	}
	starting.Wait()
	for id, err := range failures {
		e := r.endpoints[id]
		if err == nil || ctx.Err() != nil || r.noteLoss(err) {
			continue
		}
		f := finding.Finding{Cause: finding.NotTested, Text: fmt.Sprintf("%v cannot run the test's server: %v.", e, err)}
		switch {
		case errors.Is(err, unix.EADDRINUSE):
			f.Cure = finding.NewCure(e.host.name, "It shows who has the port. That may be another run of fabric", "sudo ss -tulnp")
		case probe.IsLimit(err):
			f.Cure = doctor.LimitsCure(e.host.name)
		default:
			f.Cause, f.Cure = finding.Unexplained, finding.NewCure(e.host.name, "", "krpingd doctor")
		}
		e.IsUnusable = true
		r.find(f, e)
	}
}

// eachHost calls ask for many hosts at once, and returns when all calls have.
func eachHost[Host *node | *loadedHost](hosts []Host, ask func(index int, h Host)) {
	const mostAtOnce = 256
	var calls errgroup.Group
	calls.SetLimit(mostAtOnce)
	for i, h := range hosts {
		calls.Go(func() error {
			ask(i, h)
			return nil
		})
	}
	_ = calls.Wait() // No call returns an error.
}

// findRisenLinkErrors reads the counters of the physical links again, now that the traffic is over.
func (r *run) findRisenLinkErrors(ctx context.Context) {
	hasCounters := func(e *endpoint) bool { return len(e.LinkErrors) > 0 && e.isUp() }
	hosts := slices.DeleteFunc(r.presentHosts(), func(h *node) bool { return !slices.ContainsFunc(h.endpoints, hasCounters) })
	later, failures := make([]Description, len(hosts)), make([]error, len(hosts))
	eachHost(hosts, func(i int, h *node) { later[i], failures[i] = r.cluster.Describe(ctx, h.name) })
	for i, h := range hosts {
		if err := failures[i]; err != nil && ctx.Err() == nil && !r.noteLoss(err) {
			h.lost = &rpc.LostError{Server: h.name, Reason: "it cannot read its counters: " + err.Error()}
		}
		for _, now := range later[i].Ports {
			at := slices.IndexFunc(h.endpoints, func(e *endpoint) bool { return e.PortName() == now.PortName() && hasCounters(e) })
			if at < 0 {
				continue
			}
			e := h.endpoints[at]
			if risen := now.LinkErrors.Since(e.LinkErrors); len(risen) > 0 {
				r.find(doctor.RisenLinkErrors(h.name, e.Endpoint, risen), e)
			}
			e.LinkErrors = now.LinkErrors // A port that has several interfaces gets one finding.
		}
	}
}
