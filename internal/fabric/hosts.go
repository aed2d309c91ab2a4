package fabric

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/fabric/launch"
)

type host struct {
	name, version string
	// index is its place in the user's list.
	index int
	agent.Description
	kernel    *kernel
	endpoints []*endpoint
	// lost is set if it has no agent, and aliasOf if an earlier name in the list has led to the same host.
	lost    *launch.LostError
	aliasOf *host
}

// A kernel is a machine, whose CPUs its hosts share.
type kernel struct {
	cpus   int
	stacks map[string]*host
}

// stragglerPause is how long the first sweep waits after the last arrival, once most hosts are there.
const stragglerPause = 1500 * time.Millisecond

// gather returns the hosts that have arrived and can be tested, in the user's order.
func (r *run) gather(ctx context.Context, isFirst bool) []*host {
	var arrived []*host
	for r.awaited > 0 && ctx.Err() == nil {
		r.Progress("starting agents", len(r.Hosts)-r.awaited, len(r.Hosts))
		var enough <-chan time.Time
		if isFirst && len(arrived) > max(len(r.Hosts)/2, 1) {
			enough = time.After(stragglerPause)
		}
		select {
		case a := <-r.cluster.Arrivals():
			r.awaited--
			h := r.hosts[a.Host]
			h.version, h.Description = a.Version, a.Description
			if a.Err == nil {
				arrived = append(arrived, h)
			} else if !r.noteLoss(a.Err) {
				h.lost = &launch.LostError{Host: h.name, Reason: "it cannot describe itself: " + a.Err.Error()}
			}
			continue
		case <-enough:
		case <-ctx.Done():
		}
		break
	}
	slices.SortFunc(arrived, func(a, b *host) int { return a.index - b.index })
	for _, h := range arrived {
		r.findKernel(h)
	}
	return slices.DeleteFunc(arrived, func(h *host) bool { return h.aliasOf != nil })
}

func (r *run) findKernel(h *host) {
	id := cmp.Or(h.Kernel, h.name)
	if r.kernels[id] == nil {
		r.kernels[id] = &kernel{stacks: make(map[string]*host)}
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
	_, isLost := errors.AsType[*launch.LostError](err)
	return isLost
}

// noteLoss reports whether err is the loss of a host.
func (r *run) noteLoss(err error) bool {
	lost, isLost := errors.AsType[*launch.LostError](err)
	if isLost {
		r.hosts[lost.Host].lost = lost
	}
	return isLost
}

// serve starts the server of each endpoint that has somebody to be tested with.
func (r *run) serve(ctx context.Context) {
	var starting sync.WaitGroup
	failures := make([]error, len(r.endpoints))
	for _, rail := range r.rails {
		for _, e := range rail.endpoints {
			if e.server.Port == 0 && !e.IsUnusable && e.host.lost == nil && rail.isTestable() {
				starting.Go(func() { e.server, failures[e.id] = r.cluster.Serve(ctx, e.host.name, e.addr()) })
			}
		}
	}
	starting.Wait()
	for id, err := range failures {
		e := r.endpoints[id]
		if err == nil || r.noteLoss(err) {
			continue
		}
		cure := doctor.Cure("on "+e.host.name, "krpingd doctor")
		if strings.Contains(err.Error(), "in use") {
			cure = doctor.Cure("on "+e.host.name+", shows who has the port. End that program for the test", "sudo ss -tulnp")
		}
		e.IsUnusable = true
		r.find(doctor.Finding{Cause: doctor.Unexplained, Cure: cure, Text: fmt.Sprintf("%v cannot run the test's server: %v.", e, err)}, e)
	}
}
