// Package dapl is what kdapltest and dtest share: their options, figures, waits and connections.
package dapl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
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
	// IsSoftware tells this program's own devices from the kernel's.
	IsSoftware func(device string) bool
	Guard      *guard.Guard
	// ReadFile reads a file that an argument names.
	ReadFile func(name string) ([]byte, error)
}

// isDefault reports whether the name of an adapter asks for the default one.
func isDefault(name string) bool { return name == "" || name == "0" }

// AdapterNames returns name, or else the names of the default adapters for addr.
func (e Env) AdapterNames(name string, addr netip.Addr) (names []string, err error) {
	if !isDefault(name) {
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
	Meter
	Env
	Options
	// Debug turns the call trace on for this session alone.
	Debug   bool
	Session *session.Session
	// Faults is set by a session that is to have the fault of its Options.
	Faults *fault.Injector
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
			return r.Faults.Open(r.Packets.On(r.Guard.Wrap(device, r.Session)))
		},
		Trace: func(line string) {
			if r.Debug || r.Session.Tracing() {
				r.Session.Trace(line)
			}
		},
	})
	if err != nil {
		return nil, err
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

// Verdict makes a test that was stopped say so, whatever it saw last: when both ends are stopped at
// once, either may see the other leave first.
func (r *Run) Verdict(ctx context.Context, err error) error {
	if stopped := context.Cause(ctx); stopped != nil && (errors.Is(err, stopped) || errors.Is(err, unix.ECONNRESET)) {
		err = stopped
	}
	return r.Faults.Verdict(err)
}

// Count adds to the figures.
func (r *Run) Count(t Tally) {
	r.count(t)
	if t.Took > 0 {
		r.Session.Timed(t.Took)
	}
}

// Before precedes the work of iteration n.
func (r *Run) Before(n int) { r.Faults.Before(uint64(n), nil) }

// Arrived precedes the check of what iteration n brought.
func (r *Run) Arrived(n int, payload []byte) { r.Faults.Arrived(uint64(n), payload) }

// UntilFirstClient returns ctx, limited by --wait.
func (r *Run) UntilFirstClient(ctx context.Context) (context.Context, context.CancelFunc) {
	return timeout.Limited(ctx, r.serverWait(), errno.Errorf(unix.ETIMEDOUT, "no client came in %v (--wait sets this)", r.serverWait()))
}

// RetryRefused calls try again while nobody listens, for as long as --wait allows.
func (r *Run) RetryRefused(ctx context.Context, try func() (refused bool, err error)) error {
	return timeout.Retry(ctx, r.clientWait(), func() (bool, error) {
		refused, err := try()
		if refused {
			err = fmt.Errorf("%w; is a server listening there? (tried for %v; --wait sets this)", err, r.clientWait())
		}
		return refused, err
	})
}

// During says where in the protocol err happened.
func During(step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}

// A Scope frees objects in the reverse order of their making.
type Scope struct {
	frees []func() error
}

// Add has the scope call free.
func (s *Scope) Add(free func() error) { s.frees = append(s.frees, free) }

// Empty reports whether the scope has nothing to free.
func (s *Scope) Empty() bool { return len(s.frees) == 0 }

// Free frees all that the scope has so far.
func (s *Scope) Free() (err error) {
	for _, free := range slices.Backward(s.frees) {
		err = cmp.Or(err, free())
	}
	s.frees = nil
	return err
}

// Close is Free to defer. Its failure becomes the result of a test that had none.
func (s *Scope) Close(result *error) {
	*result = cmp.Or(*result, During("cannot free the test's resources", s.Free()))
}

// CreatePZ makes a PZ that lasts as long as the scope.
func (s *Scope) CreatePZ(ia *kdapl.IA) (*kdapl.PZ, error) {
	pz, err := ia.CreatePZ()
	if err == nil {
		s.Add(pz.Free)
	}
	return pz, err
}

// A Buffer is a whole LMR.
type Buffer struct {
	LMR    *kdapl.LMR
	Bytes  []byte
	Remote kdapl.RemoteSegment
}

// CreateBuffer makes an LMR that lasts as long as the scope. size may be 0.
func (s *Scope) CreateBuffer(pz *kdapl.PZ, size int, privileges kdapl.Privileges) (Buffer, error) {
	lmr, err := pz.CreateLMR(max(size, 1), privileges)
	if err != nil {
		return Buffer{}, err
	}
	s.Add(lmr.Free)
	info, err := lmr.Query()
	return Buffer{LMR: lmr, Bytes: lmr.Bytes()[:size], Remote: info.Remote}, err
}

// Segments returns count segments of size bytes that follow each other from offset.
func (b Buffer) Segments(offset, size, count int) []kdapl.Segment {
	segments := make([]kdapl.Segment, count)
	for i := range segments {
		segments[i] = kdapl.Segment{LMR: b.LMR, Offset: offset + i*size, Length: size}
	}
	return segments
}

// All returns the buffer as one segment.
func (b Buffer) All() []kdapl.Segment { return b.Segments(0, len(b.Bytes), 1) }

// Fill sets every byte.
func Fill(data []byte, value byte) {
	for filled := copy(data, []byte{value}); filled < len(data); {
		filled += copy(data[filled:], data[:filled])
	}
}
