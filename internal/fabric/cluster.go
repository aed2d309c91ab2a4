package fabric

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A Launcher says how to start the agents.
type Launcher struct {
	// Program is the path of krpingd. Shell is the remote one, or nil for Slurm.
	Program string
	Shell   []string
	// Port is that of the servers, or 0 for any.
	Port uint16
}

// Launch is Run on real hosts. If Slurm loses one, it begins again on the rest.
func Launch(ctx context.Context, how Launcher, options Options) (*report.Report, error) {
	var lost []*rpc.LostError
	for {
		var l *launch.Launch
		var err error
		if how.Shell != nil {
			l, err = launch.Shell(ctx, options.Hosts, how.Shell, how.Program)
		} else {
			options.Progress(fmt.Sprintf("starting a Slurm step on %d nodes", len(options.Hosts)-len(lost)), 0, 0)
			l, err = launch.Slurm(ctx, options.Hosts, lost, how.Program)
		}
		if err != nil {
			return nil, err
		}
		cluster := newAgents(l, options, how.Port)
		result, err := Run(l.Context(), cluster, options)
		cluster.close()
		broken, isBroken := errors.AsType[*launch.BrokenError](err)
		if !isBroken {
			return result, err
		}
		lost = append(lost, broken.Lost...)
	}
}

// callSlack is how long an agent may take over a call, beyond the limits of its work. A driver can hold a call up for 10 seconds.
const callSlack = 15 * time.Second

// agents is the Cluster of real hosts.
type agents struct {
	launch *launch.Launch
	// port is that of the servers, or 0 for any.
	port     uint16
	arrivals chan Arrival
	workers  sync.WaitGroup

	mu      sync.Mutex
	clients map[string]*rpc.Client
}

// newAgents has each agent of a launch describe its host, and takes over the launch.
func newAgents(l *launch.Launch, options Options, port uint16) *agents {
	ctx, hosts := l.Context(), len(options.Hosts)
	a := &agents{launch: l, port: port, arrivals: make(chan Arrival, hosts), clients: make(map[string]*rpc.Client)}
	a.workers.Go(func() {
		for range hosts {
			select {
			case started := <-l.Arrivals:
				a.workers.Go(func() { a.arrivals <- a.describe(ctx, started, options) })
			case <-ctx.Done():
				return
			}
		}
	})
	return a
}

func (a *agents) describe(ctx context.Context, started launch.Arrival, options Options) Arrival {
	if started.Lost != nil {
		return Arrival{Host: started.Host, Err: started.Lost}
	}
	a.mu.Lock()
	a.clients[started.Host] = started.Agent
	a.mu.Unlock()
	snapshot, err := agent.Describe.Call(ctx, started.Agent, options.Device, 2*callSlack)
	snapshot.Name = started.Host
	return Arrival{Host: started.Host, Version: started.Agent.Version(), Description: describe(snapshot, options.Networks), Err: err}
}

func (a *agents) client(name string) *rpc.Client {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.clients[name]
}

func (a *agents) close() {
	a.launch.Close()
	a.workers.Wait()
}

func (a *agents) Arrivals() <-chan Arrival { return a.arrivals }

func (a *agents) Serve(ctx context.Context, name string, at host.Endpoint) (uint16, error) {
	return agent.Serve.Call(ctx, a.client(name), agent.ServeRequest{Device: at.Device, Addr: netip.AddrPortFrom(at.Addr(), a.port)}, callSlack)
}

func (a *agents) Measure(ctx context.Context, name string, test Test) (Figures, error) {
	series := test.series()
	result, err := agent.Measure.Call(ctx, a.client(name), series, series.Limit+callSlack)
	if err != nil {
		return Figures{}, err
	}
	return figuresOf(result), nil
}

func (a *agents) Examine(ctx context.Context, near, far doctor.Member) ([]finding.Finding, error) {
	near.Agent, far.Agent = a.client(near.Name), a.client(far.Name)
	examined, err := doctor.Between(ctx, near, far, a.port)
	if err != nil {
		return nil, err
	}
	return examined.Findings, nil
}
