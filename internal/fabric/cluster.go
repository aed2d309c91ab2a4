package fabric

import (
	"context"
	"net/netip"
	"sync"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/verbs"
)

// Agents is the Cluster of real hosts.
type Agents struct {
	launch   *launch.Launch
	arrivals chan Arrival
	stop     context.CancelFunc
	workers  sync.WaitGroup

	mu      sync.Mutex
	clients map[string]agent.Client
}

// NewAgents has each agent of a launch describe its host, and takes over the launch.
func NewAgents(ctx context.Context, l *launch.Launch, hosts int, selection agent.Selection) *Agents {
	ctx, stop := context.WithCancel(ctx)
	a := &Agents{launch: l, arrivals: make(chan Arrival, hosts), stop: stop, clients: make(map[string]agent.Client)}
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

func (a *Agents) describe(ctx context.Context, started launch.Arrival, selection agent.Selection) Arrival {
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

func (a *Agents) client(host string) agent.Client {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.clients[host]
}

// Close ends the agents.
func (a *Agents) Close() {
	a.stop()
	a.workers.Wait()
	a.launch.Close()
}

// Arrivals implements Cluster.
func (a *Agents) Arrivals() <-chan Arrival { return a.arrivals }

// Serve implements Cluster.
func (a *Agents) Serve(ctx context.Context, host string, addr netip.Addr, transport verbs.Transport) (agent.Server, error) {
	return a.client(host).Serve(ctx, addr, transport)
}

// Measure implements Cluster.
func (a *Agents) Measure(ctx context.Context, host string, test agent.Test) (agent.Figures, error) {
	return a.client(host).Measure(ctx, test)
}

// Examine implements Cluster.
func (a *Agents) Examine(ctx context.Context, near, far Address) ([]doctor.Finding, error) {
	return agent.Examine(ctx, a.client(near.Host), a.client(far.Host), near.Addr, far.Addr)
}
