package fault

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// An Injector makes one fault happen.
type Injector struct {
	fault    Fault
	happened atomic.Bool
	// armed is set from the fault's iteration on.
	armed atomic.Bool
	// lost is set once a peer has left unseen.
	lost atomic.Bool
	// standing marks the injector of a standing server, and server links those of its clients to it.
	standing bool
	server   *Injector

	mu  sync.Mutex
	qps map[*qp]struct{}
	// keys has the remote keys of the regions.
	keys map[verbs.Key]struct{}
	// payload is where the data of the fault's iteration is to arrive.
	payload []byte
	onLoss  func()
}

// New returns nil for the zero Fault.
func New(f Fault) *Injector {
	if f.Kind == "" {
		return nil
	}
	return &Injector{fault: f, qps: make(map[*qp]struct{}), keys: make(map[verbs.Key]struct{})}
}

// NewStanding is New for a server that takes many clients. Only NoDevice happens to the server itself.
func NewStanding(f Fault) *Injector {
	in := New(f)
	if in != nil {
		in.standing = true
	}
	return in
}

// ForClient returns the injector for a standing server's test with one client.
func (in *Injector) ForClient() *Injector {
	if in == nil {
		return nil
	}
	client := New(in.fault)
	client.server = in
	return client
}

// Open returns the device to use in the place of d. Only objects that come from it have the fault.
func (in *Injector) Open(d verbs.Device) (verbs.Device, error) {
	switch {
	case in == nil:
		return d, nil
	case in.happens(NoDevice):
		return nil, errno.Errorf(unix.ENODEV, "cannot open device %s: it does not answer", d.Info().Name)
	case in.standing:
		return d, nil
	}
	return &device{Device: d, in: in}, nil
}

// Before is called in each iteration, just before the step that ends with its data in payload: a
// receive, a Read or an awaited byte. payload is nil if no data is due, or if Arrived will tell of it.
func (in *Injector) Before(iteration uint64, payload []byte) {
	if in == nil || iteration != in.fault.Iteration || in.happened.Load() {
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.payload) == 0 {
		in.payload = payload
	}
	in.armed.Store(true)
	if in.happens(Disconnect) {
		for q := range in.qps {
			q.cut()
		}
	}
	in.happens(Stall)
}

// Arrived is for a test that may have reaped a completion before it could call Before, as one with
// event queues of its own may. It is called between an iteration's last step and the check of payload.
func (in *Injector) Arrived(iteration uint64, payload []byte) {
	if in == nil || in.fault.Kind != Corrupt || iteration != in.fault.Iteration {
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.payload) == 0 {
		in.payload = payload
	}
	in.armed.Store(true)
	in.corrupt()
}

// happens reports whether the fault is of this kind, and if so notes that it has happened.
func (in *Injector) happens(kind Kind) bool {
	if in.fault.Kind == kind {
		in.happened.Store(true)
	}
	return in.fault.Kind == kind
}

// due reports whether a fault of this kind, which happens once, is waiting for its chance.
func (in *Injector) due(kind Kind) bool {
	return in.fault.Kind == kind && in.armed.Load() && !in.happened.Load()
}

func (in *Injector) stalled() bool { return in.fault.Kind == Stall && in.armed.Load() }

// delivered follows each step that has brought data.
func (in *Injector) delivered() {
	if !in.due(Corrupt) {
		return
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.corrupt()
}

// corrupt needs the lock.
func (in *Injector) corrupt() {
	if len(in.payload) > 0 && !in.happened.Swap(true) {
		in.payload[len(in.payload)/2] ^= 0x10
	}
}
