package fabric

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A Launcher says how to start the agents.
type Launcher struct {
	// Shell is the remote shell, or nil for Slurm.
	Shell []string
	// Port is that of the servers, or 0 for any.
	Port uint16
}

// Launch is Run on real hosts. If Slurm loses one, it begins again on the rest.
func Launch(ctx context.Context, how Launcher, options Options) (*report.Report, error) {
	var lost []*rpc.LostError
	options.lastHeard = make(map[string]time.Time)
	for {
		var l *launch.Launch
		var err error
		if how.Shell != nil {
			l, err = launch.Shell(ctx, options.Hosts, how.Shell)
		} else {
			options.Progress(fmt.Sprintf("starting Slurm steps on %d nodes", len(options.Hosts)-len(lost)), 0, 0)
			l, err = launch.Slurm(ctx, options.Hosts, lost)
		}
		if err != nil {
			return nil, err
		}
		cluster := newAgents(l, options, how.Port)
		result, err := Run(l.Context(), cluster, options)
		broken, isBroken := errors.AsType[*launch.BrokenError](context.Cause(l.Context()))
		cluster.close()
		if !isBroken {
			return result, err
		}
		lost = append(lost, broken.Lost...)
		options.resumeAfter(result)
	}
}

// resumeAfter keeps what the loads of a broken try have found, and takes their time off the next try. try may be nil.
func (o *Options) resumeAfter(try *report.Report) {
	if try == nil || len(try.History) == 0 {
		return
	}
	o.interrupted = try
	o.loadedFor += time.Duration((try.Seconds - try.History[0].Points[0].Seconds) * float64(time.Second))
}

// callSlack is how long an agent may take over a call, beyond the limits of its work. A driver can hold a call up for 10 seconds.
const callSlack = 15 * time.Second

// agents is the Cluster of real hosts.
type agents struct {
	launch  *launch.Launch
	options Options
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
	a := &agents{launch: l, options: options, port: port, arrivals: make(chan Arrival, hosts), clients: make(map[string]*rpc.Client)}
	a.workers.Go(func() {
		for range hosts {
			select {
			case started := <-l.Arrivals:
				a.workers.Go(func() { a.arrivals <- a.greet(ctx, started) })
			case <-ctx.Done():
				return
			}
		}
	})
	return a
}

func (a *agents) greet(ctx context.Context, started launch.Arrival) Arrival {
	if started.Lost != nil {
		return Arrival{Host: started.Host, Err: started.Lost}
	}
	a.mu.Lock()
	a.clients[started.Host] = started.Agent
	a.mu.Unlock()
	description, err := a.Describe(ctx, started.Host)
	return Arrival{Host: started.Host, Version: started.Agent.Version(), Description: description, Err: err}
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

func (a *agents) Describe(ctx context.Context, name string) (Description, error) {
	snapshot, err := agent.Describe.Call(ctx, a.client(name), a.options.Device, 2*callSlack)
	snapshot.Name = name
	return describe(snapshot, a.options.Networks), err
}

func (a *agents) Reach(ctx context.Context, name, other string) (agent.Reachability, error) {
	return agent.Reach.Call(ctx, a.client(name), other, callSlack)
}

func (a *agents) Serve(ctx context.Context, name string, at host.Endpoint) (probe.Contact, error) {
	request := agent.ServeRequest{At: at, Port: a.port, IsForLoads: a.options.Loads != nil, LoadsGPU: a.options.LoadsGPUs && at.Kind == host.NIC}
	return agent.Serve.Call(ctx, a.client(name), request, 2*callSlack)
}

func (a *agents) Measure(ctx context.Context, name string, test Test) (Figures, error) {
	series := test.series()
	result, err := agent.Measure.Call(ctx, a.client(name), series, series.Limit+callSlack)
	if err != nil {
		return Figures{}, err
	}
	return figuresOf(result, series.Stages), nil
}

func (a *agents) Survey(ctx context.Context, near, far doctor.Member, plan doctor.SurveyPlan) ([2]doctor.Surveyed, error) {
	near.Agent, far.Agent = a.client(near.Name), a.client(far.Name)
	return doctor.Survey(ctx, near, far, a.port, plan)
}

func (a *agents) CountFlows(ctx context.Context, near, far doctor.Member, firstPort uint16, plan doctor.SurveyPlan) (doctor.FlowCounts, error) {
	near.Agent, far.Agent = a.client(near.Name), a.client(far.Name)
	return doctor.CountFlows(ctx, near, far, a.port, firstPort, plan)
}

func (a *agents) Trace(ctx context.Context, name string, spec probe.TraceSpec) ([]probe.Traced, error) {
	return agent.Trace.Call(ctx, a.client(name), spec, probe.TraceLimit+callSlack)
}

func (*agents) Names(ctx context.Context, addrs []netip.Addr) map[netip.Addr]string {
	return inet.Names(ctx, addrs)
}

func (a *agents) Examine(ctx context.Context, near, far doctor.Member, class host.Class) ([]finding.Finding, error) {
	near.Agent, far.Agent = a.client(near.Name), a.client(far.Name)
	examined, err := doctor.Between(ctx, near, far, a.port, class)
	if err != nil {
		return nil, err
	}
	return examined.Findings, nil
}

func (a *agents) SetWatches(ctx context.Context, name string, specs []probe.Spec) error {
	_, err := agent.SetWatches.Call(ctx, a.client(name), specs, 2*callSlack)
	return err
}

func (a *agents) SetStreams(ctx context.Context, name string, specs []probe.Spec) error {
	_, err := agent.SetStreams.Call(ctx, a.client(name), specs, 2*callSlack)
	return err
}

func (a *agents) ReadLoad(ctx context.Context, name string, queries []agent.PortQuery) (agent.Reading, error) {
	return agent.ReadLoad.Call(ctx, a.client(name), queries, callSlack)
}

func (a *agents) TestLoopback(ctx context.Context, plan doctor.LoopbackPlan) (*doctor.Loopback, error) {
	return doctor.TestLoopback(ctx, a.client(plan.Name), plan)
}
