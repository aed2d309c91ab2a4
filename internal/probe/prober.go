package probe

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe/bylid"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/gpu"
)

// A Prober runs probes for one user. It is for any number of goroutines.
type Prober struct {
	// Devices has the default device that the user has named, if any.
	Devices *devices.Set
	// StuckLimit is how long a driver may overrun a call before its probe is abandoned.
	StuckLimit time.Duration

	guard   *guard.Guard
	isGuest bool
}

// New returns a prober. isGuest says that the user has fewer rights than this process.
func New(set *devices.Set, limits *guard.Guard, isGuest bool) *Prober {
	return &Prober{Devices: set, StuckLimit: guard.StuckLimit, guard: limits, isGuest: isGuest}
}

// WithDevice returns the same prober with another default device, which may be empty.
func (p *Prober) WithDevice(name string) *Prober {
	other := *p
	other.Devices = p.Devices.WithDefault(name)
	return &other
}

// CheckPort returns an error if the prober's user may not listen on a port.
func (p *Prober) CheckPort(port uint16) error {
	giveBack, err := p.guard.TakePort(port, p.newUser(nil))
	if err == nil {
		giveBack()
	}
	return err
}

// A user is one probe, as the guard sees it.
type user struct {
	prober *Prober
	// onStuck is told when a call into the driver has overrun. It may be nil.
	onStuck      func(error)
	hasConnected atomic.Bool
}

func (p *Prober) newUser(onStuck func(error)) *user { return &user{prober: p, onStuck: onStuck} }

func (u *user) IsGuest() bool                          { return u.prober.isGuest }
func (u *user) Connecting(verbs.ConnParams)            {}
func (u *user) Connected(verbs.Device, verbs.ConnInfo) { u.hasConnected.Store(true) }

func (u *user) Watch(ctx context.Context, doing string) (returned func()) {
	limit := u.prober.StuckLimit
	return timeout.AfterOverrun(ctx, limit, func() {
		if u.onStuck != nil {
			u.onStuck(errno.Tag(guard.ErrStuck(limit, doing), errStuck))
		}
	})
}

var errStuck = errors.New("the driver is stuck")

// An opener names a device, and says how that device makes its connections.
type opener struct {
	name string
	// byLID and onListen are as for [bylid.Wrap]. If byLID is nil, the device's own connection manager is used.
	byLID    *bylid.Route
	onListen func(mailbox verbs.QPAddress)
	// node, unless nil, is the NUMA node of all buffers.
	node *int
}

// onNode is a NIC whose buffers come from one NUMA node.
type onNode struct {
	verbs.Device
	node int
}

func (d onNode) Alloc(size int) (verbs.Buffer, error) {
	buffer, err := d.Device.Alloc(size)
	if err != nil {
		return nil, err
	}
	if err := sysfs.PlaceOnNode(buffer.Bytes(), d.node, unix.MPOL_BIND); err != nil {
		return nil, errors.Join(errno.Wrap(unix.ENOMEM, err), buffer.Close())
	}
	return buffer, nil
}

func (s Spec) opener() opener { return opener{name: s.Device, byLID: s.ByLID, node: s.Memory.Node} }

func (p *Prober) open(o opener, u *user) (verbs.Device, error) {
	device, err := p.Devices.Named(o.name)
	if err != nil {
		return nil, err
	}
	if o.node != nil {
		device = onNode{device, *o.node}
	}
	if o.byLID != nil {
		device = bylid.Wrap(device, *o.byLID, o.onListen)
	}
	return p.guard.Wrap(device, u), nil
}

// env runs a test on one device, and logs nothing.
func (p *Prober) env(o opener, u *user) krping.Env {
	return krping.Env{
		Log: func(string) {}, Device: func(string, netip.Addr) (verbs.Device, error) { return p.open(o, u) },
		GPU: func(name, device string) (verbs.GPU, error) { return p.guard.WrapGPU(gpu.Choose(name, device)) },
	}
}

// runGuarded runs a test until it returns, or until the driver is stuck. A test that is stuck keeps its goroutine and its
// memory until the driver returns. adjust may change the test's Env.
func (p *Prober) runGuarded(ctx context.Context, test *krping.Test, device opener, adjust func(*krping.Env, *user)) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error, 1)
	end := func(err error) {
		select {
		case ended <- err:
		default:
		}
	}
	u := p.newUser(end)
	env := p.env(device, u)
	adjust(&env, u)
	defer timeout.AfterOverrun(ctx, 2*p.StuckLimit, func() { end(errno.Tag(guard.ErrStuck(2*p.StuckLimit, "stopping"), errStuck)) })()
	go func() { end(errno.Catch(func() error { return test.Run(ctx, env) })) }()
	return <-ended
}

// config returns the krping client that a Spec describes.
func (p *Prober) config(s Spec) krping.Config {
	c := krping.Config{
		Role: krping.Client, Addr: s.To.Addr().String(), Port: s.To.Port(), Source: s.From, SourcePort: s.SourcePort,
		TOS: s.Class.Get(host.TOS), ServiceLevel: s.Class.Get(host.SL), AckTimeout: s.AckTimeout,
		Kind: s.Kind, Op: s.Op, Size: s.Size, Count: s.Count, QPs: s.QPs, TxDepth: s.Depth, Validate: s.Validate,
		Warmup: s.Warmup, Duration: s.Duration, Interval: s.Interval, Timeout: cmp.Or(s.Timeout, defaultTimeout),
		GPU: s.Memory.GPU, MemMode: krping.MR, Wait: new(time.Duration(0)),
	}
	if device, err := p.Devices.Named(s.Device); err == nil && s.Kind == krping.Ping && s.Validate {
		c.CRC = device.Info().Features.Has(verbs.MPACRC) // A bad CRC blames the path, where a mismatch could also be a host's fault.
	}
	return c
}

// defaultTimeout is for a Spec that has none, because a probe must never wait for ever.
const defaultTimeout = 3 * time.Second
