package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/rpc"
)

const (
	// checkLimit leaves three seconds to end the probes, so that a check is over within 20 seconds.
	checkLimit = 17 * time.Second
	// callLimit is for an agent that hangs. It exceeds checkLimit, which ends every call of a healthy agent first.
	callLimit = 30 * time.Second
	// suspiciousWait is how long the last call must have gone unanswered before the listener is blamed for a check's overrun.
	suspiciousWait = 5 * time.Second
)

var errOutOfTime = fmt.Errorf("the check was not over in %v", checkLimit)

// A Target is the far end of a link.
type Target struct {
	Addr netip.Addr
	// Port, unless 0, is the port of a listener or of a plain server.
	Port uint16
	// Source and Via may be invalid. Via is another address of the far host, which is tried if nothing comes back from Addr.
	Source, Via netip.Addr
	// Device is the device that the user has named, if any.
	Device string
	// Classes has the traffic classes that the user has named, and InUse those that the user's jobs would use.
	Classes, InUse []host.Class
}

// Check returns an error if the target cannot be meant.
func (t Target) Check() error {
	switch {
	case !inet.IsUnicast(t.Addr):
		return fmt.Errorf("%v is not the address of one host", t.Addr)
	case t.Addr.Is6() && t.Addr.IsLinkLocalUnicast() && route.MTU(t.Addr.Zone()) == 0:
		return fmt.Errorf("the link-local address %v needs an interface of this machine, as in %v%%eth0", t.Addr, t.Addr.WithZone(""))
	case !t.Source.IsValid():
	case t.Source.Is4() != t.Addr.Is4():
		return fmt.Errorf("%v and %v are not of one address family", t.Source, t.Addr)
	case !inet.IsUnicast(t.Source) || !t.Source.IsLoopback() && len(route.Owners(t.Source)) == 0:
		return fmt.Errorf("%v is not an address of this machine", t.Source)
	}
	return nil
}

// A check is the examination of one link, while it runs.
type check struct {
	results
	// agents has the sender of each direction. The far one is nil if there is no listener.
	agents [2]*remote
}

// A Member is one port of a cluster, whose agent can be reached whatever the link under test does.
type Member struct {
	Agent rpc.Caller
	// Name is what the cluster calls the host.
	Name string
	host.Endpoint
}

// Between checks the link between two members of a cluster, in one traffic class. port is as a listener's, or is 0 for any port.
// The error is the cause of ctx, or the *rpc.LostError of an agent.
func Between(ctx context.Context, near, far Member, port uint16, class host.Class) (*Report, error) {
	c, err := between(ctx, near, far, port, class)
	if err == nil && c.here.NoRoute != "" { // Only a check from the other end can compare the two netmasks.
		var reverse *check
		reverse, err = between(ctx, far, near, port, class)
		if err == nil && reverse.routes[back].IsMissing {
			c = reverse
		}
	}
	if err != nil {
		return nil, err
	}
	return c.diagnose(), nil
}

func between(ctx context.Context, near, far Member, port uint16, class host.Class) (*check, error) {
	limited, cancel := context.WithTimeoutCause(ctx, checkLimit, errOutOfTime)
	defer cancel()
	c := &check{agents: [2]*remote{{caller: near.Agent, name: near.Name}, {caller: far.Agent, name: far.Name}}}
	c.target, c.isInCluster = Target{Addr: far.Addr(), Source: near.Addr(), Device: near.Device}, true
	c.classes = []host.PlannedClass{{Class: class}}
	request := agent.LinkRequest{Device: far.Device, Port: port}
	if near.ByLID {
		c.lidPort, request.LIDPort = near.PortName(), far.PortName()
	}
	c.failure = c.openNear(limited)
	if c.failure == nil && c.here.NoRoute == "" {
		c.failure = c.examineWith(limited, request)
	}
	return c, closeLinks(ctx, c.agents)
}

// closeLinks returns the cause of ctx, or the error of an agent that is lost.
func closeLinks(ctx context.Context, agents [2]*remote) error {
	err := context.Cause(ctx)
	for _, a := range agents {
		if a == nil || a.isListener {
			continue
		}
		if a.link != 0 {
			_, _ = call(ctx, a, agent.CloseLink, rpc.None{}) // An agent that is lost is noted.
		}
		err = errors.Join(err, a.lost)
	}
	return err
}

func (c *check) openNear(ctx context.Context) (err error) {
	request := agent.LinkRequest{Addr: c.target.Source, Peer: c.target.Addr, Device: c.target.Device, LIDPort: c.lidPort}
	c.here, err = c.agents[out].open(ctx, request)
	return err
}

// examineWith opens the far end, and carries out the plan.
func (c *check) examineWith(ctx context.Context, far agent.LinkRequest) error {
	far.Addr, far.Peer, far.IsFar = c.target.Addr, c.here.Addr, true
	there, err := c.agents[back].open(ctx, far)
	if err != nil {
		return err
	}
	if !c.here.ByLID {
		there.Addr = c.target.Addr
	}
	c.there, c.tcpAnswers = &there, !c.isVia
	return c.followPlan(ctx)
}

func (c *check) followPlan(ctx context.Context) error {
	for next := c.nextStep(); next != noStep; next = c.nextStep() {
		c.done = append(c.done, next)
		if err := c.take(ctx, next); err != nil {
			return err
		}
	}
	return nil
}

// A remote is the agent at one end of the link.
type remote struct {
	caller rpc.Caller
	// name, unless empty, replaces the name that the host gives itself.
	name       string
	isListener bool
	link       int
	// lost is set once the agent has gone.
	lost error
}

func (r *remote) open(ctx context.Context, request agent.LinkRequest) (agent.End, error) {
	start := time.Now()
	end, err := agent.OpenLink.Call(ctx, r.caller, request, callLimit)
	r.link = end.Link
	if r.name != "" {
		end.Host.Name = r.name
	}
	return end, r.explain(ctx, err, start)
}

// call calls a method of the link that the agent has open.
func call[Args, Answer any](ctx context.Context, r *remote, method rpc.Method[agent.On[Args], Answer], args Args) (Answer, error) {
	if ctx.Err() != nil {
		return *new(Answer), context.Cause(ctx)
	}
	start := time.Now()
	answer, err := method.Call(ctx, r.caller, agent.On[Args]{Link: r.link, Args: args}, callLimit)
	return answer, r.explain(ctx, err, start)
}

// explain says whose error a failed call has, and notes an agent that is lost.
func (r *remote) explain(ctx context.Context, err error, start time.Time) error {
	lost, isLost := errors.AsType[*rpc.LostError](err)
	if isLost {
		r.lost = err
	}
	switch waited := time.Since(start); {
	case err == nil:
		return nil
	case r.isListener && (errors.Is(err, rpc.ErrServerSilent) || ctx.Err() != nil && waited > suspiciousWait):
		return fmt.Errorf("the listener has not answered for %v: it is suspended, or the link has died", waited.Round(time.Second))
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case r.isListener && isLost:
		return errno.Tag(errors.New("the connection to the listener failed: "+lost.Reason), lost)
	case r.isListener:
		return fmt.Errorf("the listener says: %w", err)
	case r.name != "" && !isLost:
		return fmt.Errorf("on %s, %w", r.name, err)
	}
	return err
}
