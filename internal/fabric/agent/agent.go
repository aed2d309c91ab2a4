package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/verbs"
)

// A Host is where an agent runs.
type Host struct {
	Name string
	// Devices has this host's default, which the coordinator's overrides.
	Devices *devices.Set
	// IsGuest says that the agent is part of a daemon, and its user has fewer rights than that.
	IsGuest bool
}

type agent struct {
	host Host
	// workers are the servers and the checks, which outlast the calls that start them.
	workers sync.WaitGroup

	mu        sync.Mutex
	node      doctor.Node
	port      uint16
	endpoints map[netip.Addr]*endpoint
}

// An endpoint is a Port in use.
type endpoint struct {
	Port
	// mu is held for the whole of a call.
	mu          sync.Mutex
	device      verbs.Device
	examination *examination
	responder   *doctor.Responder
}

// Run answers a coordinator until its input or ctx ends.
func Run(ctx context.Context, host Host, in io.ReadCloser, out io.Writer) error {
	a := &agent{host: host}
	err := launch.Serve(ctx, host.Name, in, out, a.handle)
	a.workers.Wait()
	for _, e := range a.endpoints {
		e.endResponse()
	}
	return err
}

func (a *agent) handle(ctx context.Context, text []byte) ([]byte, error) {
	var r request
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, err
	}
	switch {
	case r.Describe != nil:
		d, err := a.describe(*r.Describe)
		if err != nil {
			return nil, err
		}
		return json.Marshal(d)
	case r.Serve != nil:
		return at(a, r.Serve.Addr, false, func(e *endpoint) (Server, error) { return a.serve(ctx, e) })
	case r.Measure != nil:
		return at(a, r.Measure.From, true, func(e *endpoint) (Figures, error) { return e.measure(ctx, *r.Measure), nil })
	case r.Examine != nil:
		return at(a, r.Examine.Own, true, func(e *endpoint) (turn, error) { return a.examine(ctx, e, *r.Examine) })
	case r.Respond != nil:
		return at(a, r.Respond.Own, true, func(e *endpoint) (json.RawMessage, error) { return a.respond(ctx, e, *r.Respond) })
	}
	return nil, errors.New("the agent does not know that call: upgrade its krpingd")
}

// at does the work of a call that is for one endpoint.
func at[Answer Server | Figures | turn | json.RawMessage](a *agent, addr netip.Addr, isServing bool, work func(*endpoint) (Answer, error)) ([]byte, error) {
	a.mu.Lock()
	e := a.endpoints[addr]
	a.mu.Unlock()
	if e == nil {
		return nil, fmt.Errorf("the agent has no port with the address %v", addr)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if (e.device != nil) != isServing {
		return nil, errOutOfOrder
	}
	answer, err := work(e)
	if err != nil {
		return nil, err
	}
	return json.Marshal(answer)
}

var errOutOfOrder = errors.New("that call is out of order")

func (a *agent) describe(s Selection) (Description, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.endpoints != nil {
		return Description{}, errOutOfOrder
	}
	if a.host.IsGuest && s.Port != 0 && s.Port < 1024 {
		return Description{}, errors.New("only the daemon's own user may have it listen on a privileged port")
	}
	a.node, a.port = doctor.Node{Set: a.host.Devices.WithDefault(cmp.Or(s.Device, a.host.Devices.Default)), Name: a.host.Name}, s.Port
	d, err := describe(a.node, s.Networks)
	a.endpoints = make(map[netip.Addr]*endpoint)
	for _, p := range d.Ports {
		a.endpoints[p.Addr.Addr()] = &endpoint{Port: p}
	}
	return d, err
}
