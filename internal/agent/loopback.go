package agent

// This file runs probes from one port of this host to the same port, or to another of its ports.

import (
	"context"
	"time"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs/gpu"
)

// An InsideRequest asks for a [host.Inside]. Device is the device that the user has named, if any.
type InsideRequest struct {
	Device   string `json:",omitempty"`
	WithGPUs bool
}

// A Loop is a series of probes within this host. The far end has host memory near its NIC.
type Loop struct {
	From, To host.Endpoint
	Memory   probe.Memory `json:",omitzero"`
	Stages   []probe.Traffic
}

// LoopLimit is the time that one Loop may take.
const LoopLimit = 20 * time.Second

func (a *Agent) describeInside(_ context.Context, r InsideRequest) (host.Inside, error) {
	return host.TakeInside(a.devicesFor(r.Device), r.WithGPUs), nil
}

// runLoops keeps a GPU open from one loop to the next, because to open it takes longer than a loop. Only one is open at a time.
func (a *Agent) runLoops(ctx context.Context, loops []Loop) (all []SeriesResult, _ error) {
	held, release := "", func() {}
	defer func() { release() }()
	for _, l := range loops {
		if name := l.Memory.GPU; name != held {
			release()
			held, release = name, holdGPU(name, l.From.Device)
		}
		all = append(all, a.runLoop(ctx, l))
	}
	return all, context.Cause(ctx)
}

// holdGPU does nothing if the GPU cannot be opened. The probe then says why.
func holdGPU(name, device string) (release func()) {
	if name != "" {
		if held, err := gpu.Choose(name, device); err == nil {
			return func() { _ = held.Close() } // It has no buffers.
		}
	}
	return func() {}
}

func (a *Agent) runLoop(ctx context.Context, l Loop) (r SeriesResult) {
	ctx, cancel := context.WithTimeout(ctx, LoopLimit)
	defer cancel()
	spec := probe.ServerAt(l.To, 0)
	spec.MaxClients, spec.MaxSize, spec.MaxQPs = maxPartners, MaxProbeSize, MaxProbeQPs
	server, err := a.prober.Serve(ctx, spec)
	if err != nil {
		return SeriesResult{Results: []probe.Result{{Failure: probe.FailureOf(err)}}}
	}
	defer server.Close()
	return a.runStages(ctx, probe.Spec{Path: probe.PathTo(server.Contact, l.From, host.Class{}), Memory: l.Memory}, l.Stages)
}
