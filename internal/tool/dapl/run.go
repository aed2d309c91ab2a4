// Package dapl is what kdapltest and dtest share: adapters, events and connections, on top of package harness.
package dapl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// Env is what a tool needs from the program that runs it.
type Env struct {
	Registry *kdapl.Registry
	// Default returns the adapter on which to reach addr or, for a wildcard, all those to listen on.
	Default func(addr netip.Addr) ([]kdapl.Adapter, error)
	// ExplainUnknown completes the error for an adapter that is not there.
	ExplainUnknown func(error) error
	// IsSoftware tells this program's own devices from the kernel's.
	IsSoftware func(device string) bool
	Guard      *guard.Guard
	// ReadFile reads a file that an argument names.
	ReadFile func(name string) ([]byte, error)
}

// isDefault reports whether the name of an adapter asks for the default one. kdapltest's scripts say 0.
func (e Env) isDefault(name string) bool {
	return name == "" || name == "0" && !slices.ContainsFunc(e.Registry.Adapters(), func(a kdapl.Adapter) bool { return a.Name == name })
}

// AdapterNames returns name, or else the names of the default adapters for addr.
func (e Env) AdapterNames(name string, addr netip.Addr) (names []string, err error) {
	if !e.isDefault(name) {
		return []string{name}, nil
	}
	adapters, err := e.Default(addr)
	for _, adapter := range adapters {
		names = append(names, adapter.Name)
	}
	return names, err
}

// A Run is one session of a tool.
type Run struct {
	Env
	harness.Options
	Meter stats.Meter
	// Debug turns the call trace on for this session alone.
	Debug   bool
	Session *session.Session
	// Faults is set by a session that is to have the fault of its Options.
	Faults *fault.Injector

	connections harness.Connections
	mu          sync.Mutex
	progress    session.Progress
}

// Printf adds each line of the text to the tool's output.
func (r *Run) Printf(format string, args ...any) {
	for line := range strings.SplitSeq(fmt.Sprintf(format, args...), "\n") {
		r.Session.Log(line)
	}
}

// Open opens an adapter, and has scope close it.
func (r *Run) Open(scope *Scope, name string) (*kdapl.IA, error) {
	ia, err := r.Registry.Open(name, kdapl.IAConfig{
		Open: func(device verbs.Device) (verbs.Device, error) {
			return r.Faults.Open(harness.OnNewQP(r.Guard.Wrap(device, r.Session), r.Meter.Packets.Watch, r.connections.Add))
		},
		Trace: func(line string) {
			if r.Debug || r.Session.Tracing() {
				r.Session.Trace(line)
			}
		},
	})
	if err != nil {
		return nil, r.ExplainUnknown(err)
	}
	scope.Add(func() error {
		err := ia.Close(kdapl.Graceful)
		if errors.Is(err, kdapl.ErrInvalidState) {
			_ = ia.Close(kdapl.Abrupt) // the first error says what was left
		}
		return err
	})
	return ia, nil
}

// OpenFor opens the adapter called name, or else the default one for addr.
func (r *Run) OpenFor(scope *Scope, name string, addr netip.Addr) (*kdapl.IA, error) {
	names, err := r.AdapterNames(name, addr)
	if err != nil {
		return nil, err
	}
	return r.Open(scope, names[0])
}

// Describe queries an IA, and makes it the one that the session's result names.
func (r *Run) Describe(ia *kdapl.IA) (kdapl.IAInfo, error) {
	info, err := ia.Query()
	r.Update(func(p *session.Progress) { p.Adapter, p.Device = info.Name, info.Device })
	return info, err
}

// Do runs a test in session s, with its faults, and returns its result. No DAPL test is endless, so a
// stop soon ends the test's context, unless the peer has gone already and the test can tell how.
func (r *Run) Do(ctx context.Context, s *session.Session, faults *fault.Injector, test func(context.Context) error) error {
	r.Session, r.Meter.Timed = s, s.Timed
	ctx, cancel := faults.Watch(ctx, r.Timeout)
	defer cancel()
	stop := harness.NewStop(ctx, harness.Peer{Gone: r.connections.Gone})
	defer stop.Close()
	err := stop.Verdict(test(stop), false)
	return r.Faults.Verdict(err)
}

// AwaitDelivery returns once all of the session's completed work has reached the peer. A clock must not stop before that.
func (r *Run) AwaitDelivery(ctx context.Context) error { return r.connections.AwaitDelivery(ctx) }

// Before precedes the work of iteration n.
func (r *Run) Before(n int) { r.Faults.Before(uint64(n), nil) }

// Arrived precedes the check of what iteration n brought.
func (r *Run) Arrived(n int, payload []byte) { r.Faults.Arrived(uint64(n), payload) }

// Update changes what the session's result says, apart from its figures.
func (r *Run) Update(change func(*session.Progress)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.progress)
}

// Progress implements [session.Job].
func (r *Run) Progress() session.Progress {
	r.mu.Lock()
	p := r.progress
	r.mu.Unlock()
	p.State = cmp.Or(p.State, session.Connecting)
	p.SetFigures(r.Meter.Figures())
	return p
}

// Latency implements [session.Job].
func (r *Run) Latency() *session.Latency { return session.NewLatency(r.Meter.Latency()) }
