package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/verbs/gpu"
)

const (
	// MaxCalls is how many calls an agent should run at once. A coordinator makes one call at a time for each port.
	MaxCalls = 1024
	// maxPartners is room at a cluster's server for one partner, and for what is left of partners that have fallen silent.
	maxPartners = 32
	// maxLoadPartners is twice the most flows that the loads bring to one port.
	maxLoadPartners = 256
	// portWait is how long a server waits for its port, which the agent of a run that has just ended may still have.
	portWait = 5 * time.Second
)

// An Agent has what one caller has opened on this host.
type Agent struct {
	prober *probe.Prober
	// linkServers may be shared with other agents.
	linkServers *linkServers
	// stranger is set if the caller has come to a listener.
	stranger *Stranger

	watches lasting[*watch]
	streams lasting[*stream]

	mu      sync.Mutex
	servers []*probe.Server
	// releases gives back the GPUs that the servers use.
	releases []func()
	links    map[int]*link
	lastLink int
}

// New returns an agent for a caller that is trusted as far as the prober's user is. The caller must call Close.
func New(prober *probe.Prober) *Agent {
	return &Agent{prober: prober, linkServers: newLinkServers(prober), links: make(map[int]*link)}
}

// Methods returns the methods that the agent's caller may use.
func (a *Agent) Methods() rpc.Mux {
	mux := make(rpc.Mux)
	OpenLink.Handle(mux, a.openLink)
	CloseLink.Handle(mux, a.closeLink)
	handleOnLink(a, mux, ReadRoute, (*link).readRoute)
	handleOnLink(a, mux, OpenFlows, (*link).openFlows)
	handleOnLink(a, mux, JoinFlows, (*link).joinFlows)
	handleOnLink(a, mux, Exchange, (*link).exchange)
	handleOnLink(a, mux, ReadFlows, (*link).readFlows)
	handleOnLink(a, mux, TraceFlows, (*link).traceFlows)
	handleOnLink(a, mux, ReadCounters, (*link).readCounters)
	handleOnLink(a, mux, ServeLink, (*link).serve)
	if a.stranger == nil {
		handleOnLink(a, mux, RunProbes, (*link).runProbes)
		handleOnLink(a, mux, StartStream, (*link).startStream)
		handleOnLink(a, mux, StopStream, (*link).stopStream)
		Describe.Handle(mux, a.describe)
		Serve.Handle(mux, a.serve)
		Measure.Handle(mux, a.measure)
		Trace.Handle(mux, probe.Trace)
		Reach.Handle(mux, reach)
		DescribeInside.Handle(mux, a.describeInside)
		RunLoops.Handle(mux, a.runLoops)
		SetWatches.Handle(mux, a.setWatches)
		SetStreams.Handle(mux, a.setStreams)
		ReadLoad.Handle(mux, a.readLoad)
	}
	return mux
}

// Close frees all that the agent has opened. No call may be under way.
func (a *Agent) Close() {
	var closing sync.WaitGroup // Each may wait a moment for a peer.
	closing.Go(a.watches.close)
	closing.Go(a.streams.close)
	for _, s := range a.servers {
		closing.Go(s.Close)
	}
	for _, l := range a.links {
		closing.Go(l.close)
	}
	closing.Wait()
	for _, release := range a.releases {
		release()
	}
}

// devicesFor returns the host's devices. The device that the caller's user has named overrides this host's default.
func (a *Agent) devicesFor(named string) *devices.Set {
	return a.prober.Devices.WithDefault(cmp.Or(named, a.prober.Devices.Default))
}

func (a *Agent) describe(_ context.Context, named string) (host.Snapshot, error) {
	return host.Take(a.devicesFor(named)), nil
}

func (a *Agent) serve(ctx context.Context, r ServeRequest) (probe.Contact, error) {
	spec := probe.ServerAt(r.At, r.Port)
	spec.MaxClients, spec.MaxSize, spec.MaxQPs = maxPartners, MaxProbeSize, MaxProbeQPs
	if r.IsForLoads {
		spec.MaxClients, spec.ClientLimit, spec.CountsSends = maxLoadPartners, math.MaxInt64, true
	}
	if r.LoadsGPU {
		spec.GPU = gpu.Near
		release := holdGPU(gpu.Near, r.At.Device) // Otherwise each round would open it anew.
		a.mu.Lock()
		a.releases = append(a.releases, release)
		a.mu.Unlock()
	}
	var server *probe.Server
	err := timeout.Retry(ctx, portWait, func() (again bool, err error) {
		server, err = a.prober.Serve(ctx, spec)
		return errors.Is(err, unix.EADDRINUSE), err
	})
	if err != nil {
		return probe.Contact{}, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.servers = append(a.servers, server)
	return server.Contact, nil
}

func (a *Agent) measure(ctx context.Context, s Series) (r SeriesResult, err error) {
	if s.FollowsRoutes {
		if owner, by := route.Detour(s.From, s.To.Addr()); by != "" { // The figures would be those of another interface.
			failure := &probe.Failure{Cause: finding.WrongInterface, Text: fmt.Sprintf("the packets of %s leave by %s", owner, by)}
			return SeriesResult{Results: []probe.Result{{Failure: failure}}}, nil
		}
	}
	device, err := a.prober.Devices.Named(s.Device)
	if err != nil {
		return r, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, s.Limit, fmt.Errorf("not over in %v", s.Limit))
	defer cancel()
	before := host.SignsOfLoss(device, s.Port)
	r = a.runStages(ctx, probe.Spec{Path: s.Path}, s.Stages)
	r.SignsOfLoss = max(host.SignsOfLoss(device, s.Port), before) - before
	return r, nil
}

// runStages stops after the first stage that fails.
func (a *Agent) runStages(ctx context.Context, spec probe.Spec, stages []probe.Traffic) (r SeriesResult) {
	for _, stage := range stages {
		spec.Traffic = stage
		result := a.prober.Run(ctx, spec)
		r.Results = append(r.Results, result)
		if !result.Passed() {
			break
		}
	}
	return r
}

// Forward passes every call on to the agent of a daemon. device is this host's default device, which may be empty.
func Forward(daemon rpc.Caller, device string) rpc.Caller {
	return rpc.CallerFunc(func(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error) {
		if method == string(Describe) && string(request) == `""` {
			request, _ = json.Marshal(device) // A string cannot fail.
		}
		return daemon.Call(ctx, method, request, limit)
	})
}
