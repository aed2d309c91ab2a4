package fabric

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/fabric/report"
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
	var lost []*launch.LostError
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
		cluster := newAgents(l, len(options.Hosts), agent.Selection{Device: options.Device, Networks: options.Networks, Port: how.Port})
		result, err := Run(l.Context(), cluster, options)
		cluster.close()
		broken, isBroken := errors.AsType[*launch.BrokenError](err)
		if !isBroken {
			return result, err
		}
		lost = append(lost, broken.Lost...)
	}
}

// agents is the Cluster of real hosts.
type agents struct {
	launch   *launch.Launch
	arrivals chan Arrival
	workers  sync.WaitGroup

	mu      sync.Mutex
	clients map[string]agent.Client
}

// newAgents has each agent of a launch describe its host, and takes over the launch.
func newAgents(l *launch.Launch, hosts int, selection agent.Selection) *agents {
	ctx, a := l.Context(), &agents{launch: l, arrivals: make(chan Arrival, hosts), clients: make(map[string]agent.Client)}
	a.workers.Go(func() {
		for range hosts {
			select {
			case started := <-l.Arrivals:
				a.workers.Go(func() { a.arrivals <- a.describe(ctx, started, selection) })
			case <-ctx.Done():
				return
			}
		}
	})
	return a
}

func (a *agents) describe(ctx context.Context, started launch.Arrival, selection agent.Selection) Arrival {
	if started.Lost != nil {
		return Arrival{Host: started.Host, Err: started.Lost}
	}
	client := agent.Client{Agent: started.Agent}
	a.mu.Lock()
	a.clients[started.Host] = client
	a.mu.Unlock()
	description, err := client.Describe(ctx, selection)
	return Arrival{Host: started.Host, Version: started.Agent.Version(), Description: description, Err: err}
}

func (a *agents) client(host string) agent.Client {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.clients[host]
}

func (a *agents) close() {
	a.launch.Close()
	a.workers.Wait()
}

func (a *agents) Arrivals() <-chan Arrival { return a.arrivals }

func (a *agents) Serve(ctx context.Context, host string, addr netip.Addr) (agent.Server, error) {
	return a.client(host).Serve(ctx, addr)
}

func (a *agents) Measure(ctx context.Context, host string, test agent.Test) (agent.Figures, error) {
	return a.client(host).Measure(ctx, test)
}

func (a *agents) Examine(ctx context.Context, near, far Address) ([]doctor.Finding, error) {
	return agent.Examine(ctx, a.client(near.Host), a.client(far.Host), near.Addr, far.Addr)
}
