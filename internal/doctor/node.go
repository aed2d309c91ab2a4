package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/verbs"
)

// A Node is this host as one of a cluster, whose hosts can talk by other means than the links under test.
type Node struct {
	Set *devices.Set
	// Name is what the cluster calls it.
	Name string
}

// Check is Host, under the node's name.
func (n Node) Check() *Report {
	r := newReport()
	facts := gatherHost(n.Set, n.Set.Default)
	facts.Name = n.Name
	facts.check(r, n.Set.Default != "")
	return r
}

// CheckAddress checks only what concerns one of the node's addresses.
func (n Node) CheckAddress(addr netip.Addr) *Report {
	d := diagnosis{new(observations), newReport()}
	d.here, _ = chooseDevice(n.Set, addr)
	d.here.Host.Name = n.Name
	d.checkHosts()
	return d.Report
}

// Device returns the device that serves an address.
func (n Node) Device(addr netip.Addr) (verbs.Device, error) {
	facts, device := chooseDevice(n.Set, addr)
	if device == nil {
		return nil, errors.New(facts.Problem)
	}
	return device, nil
}

// A Relay takes a question to the other node's Responder, and brings its answer.
type Relay func(ctx context.Context, question json.RawMessage) (answer json.RawMessage, err error)

func (r Relay) ask(ctx context.Context, q question) (a answer, err error) {
	message, err := json.Marshal(q)
	if err == nil {
		message, err = r(ctx, message)
	}
	if err == nil {
		err = json.Unmarshal(message, &a)
	}
	if err != nil {
		return a, err
	}
	return a, a.err()
}

// Examine is Link for two nodes. It ends within 20 s, or with ctx.
func (n Node) Examine(ctx context.Context, near, far netip.Addr, relay Relay) *Report {
	ctx, cancel := context.WithTimeoutCause(ctx, checkLimit, errOutOfTime)
	defer cancel()
	e := &examination{local: &agent{set: n.Set, name: n.Name}}
	defer e.local.close()
	e.target, e.isRelayed, e.ends = Target{Addr: far, Source: near}, true, [2]asker{e.local, relay}
	_, e.noRoute = e.chooseSource(ctx)
	e.failure = e.describeHere(ctx, near)
	if e.noRoute == nil && e.failure == nil {
		e.failure = e.examineListener(ctx)
	}
	return e.diagnose()
}

// A Responder is the far end of one Examine. It is for one goroutine at a time.
type Responder struct{ agent agent }

// Respond takes this node's address and the examiner's. port is as a listener's, or 0 for any.
func (n Node) Respond(addr, examiner netip.Addr, port uint16) *Responder {
	listener := &Listener{set: n.Set, port: port, servers: servers{running: make(map[serverKey]*server)}}
	return &Responder{agent{set: n.Set, name: n.Name, listener: listener, askedAt: addr, askedFrom: examiner}}
}

// Answer returns what goes back through the Relay. Its error is for a message that is no question.
func (r *Responder) Answer(ctx context.Context, message json.RawMessage) (json.RawMessage, error) {
	var q question
	if err := json.Unmarshal(message, &q); err != nil {
		return nil, err
	}
	a, err := r.agent.ask(ctx, q)
	if err != nil {
		a = answer{Error: err.Error()}
	}
	return json.Marshal(a)
}

// Close frees what the questions have opened.
func (r *Responder) Close() { r.agent.close() }
