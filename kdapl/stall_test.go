package kdapl

import (
	"context"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// A hookedDevice runs a hook in the place where a call would wait for its peer or its driver.
type hookedDevice struct {
	verbs.Device
	hook atomic.Pointer[func(call string)]
}

func newHookedDevice(name string) *hookedDevice {
	return &hookedDevice{Device: iwarp.New(iwarp.Config{Name: name})}
}

func (d *hookedDevice) enter(call string) {
	if hook := d.hook.Load(); hook != nil {
		(*hook)(call)
	}
}

// onNext runs act in the next call with that name, and in no other.
func (d *hookedDevice) onNext(name string, act func()) {
	var done atomic.Bool
	d.hook.Store(new(func(call string) {
		if call == name && !done.Swap(true) {
			act()
		}
	}))
}

// stall starts slow, and returns once that is stuck in a call of the device. finish lets it go on.
func (d *hookedDevice) stall(t *testing.T, call string, slow func() error) (finish func() error) {
	entered, resume, result := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	ctx := testenv.Context(t)
	d.onNext(call, func() {
		close(entered)
		select {
		case <-resume:
		case <-ctx.Done():
			t.Errorf("other calls waited for %s", call)
		}
	})
	go func() { result <- slow() }()
	select {
	case <-entered:
	case <-ctx.Done():
		t.Fatalf("%s was never called", call)
	}
	return func() error {
		close(resume)
		return <-result
	}
}

func (d *hookedDevice) Ports() ([]verbs.Port, error) {
	d.enter("Device.Ports")
	return d.Device.Ports()
}

type hookedCQ struct {
	verbs.CQ
	device *hookedDevice
}

func (d *hookedDevice) CreateCQ(depth int) (verbs.CQ, error) {
	cq, err := d.Device.CreateCQ(depth)
	return hookedCQ{cq, d}, err
}

func (c hookedCQ) Wait(ctx context.Context, out []verbs.Completion) (int, error) {
	c.device.enter("CQ.Wait")
	return c.CQ.Wait(ctx, out)
}

type hookedQP struct {
	verbs.QP
	device *hookedDevice
}

func (d *hookedDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	config.SendCQ, config.RecvCQ = config.SendCQ.(hookedCQ).CQ, config.RecvCQ.(hookedCQ).CQ
	qp, err := d.Device.CreateQP(config)
	return hookedQP{qp, d}, err
}

func (q hookedQP) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	q.device.enter("QP.Connect")
	return q.QP.Connect(ctx, route, params)
}

func (q hookedQP) Disconnect() {
	q.device.enter("QP.Disconnect")
	q.QP.Disconnect()
}

func (q hookedQP) Close() error {
	q.device.enter("QP.Close")
	return q.QP.Close()
}

type hookedListener struct {
	verbs.Listener
	device *hookedDevice
}

func (d *hookedDevice) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	listener, err := d.Device.Listen(local, options...)
	return hookedListener{listener, d}, err
}

func (l hookedListener) Next(ctx context.Context) (verbs.Request, error) {
	l.device.enter("Listener.Next")
	request, err := l.Listener.Next(ctx)
	return hookedRequest{request, l.device}, err
}

func (l hookedListener) Close() error {
	l.device.enter("Listener.Close")
	return l.Listener.Close()
}

type hookedRequest struct {
	verbs.Request
	device *hookedDevice
}

func (r hookedRequest) Accept(ctx context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	r.device.enter("Request.Accept")
	return r.Request.Accept(ctx, with.(hookedQP).QP, params)
}

func (r hookedRequest) Reject(privateData []byte) error {
	r.device.enter("Request.Reject")
	return r.Request.Reject(privateData)
}

func TestASlowCallLeavesTheIAAlone(t *testing.T) {
	for _, c := range []struct {
		name, stuckIn string
		// prepare is given a connected EP, and returns the call that is to be slow.
		prepare func(*rig, end) func() error
	}{
		{"Free", "QP.Close", func(_ *rig, a end) func() error { return a.Free }},
		{"FreeConnected", "QP.Disconnect", func(_ *rig, a end) func() error { return a.Free }},
		{"Disconnect", "QP.Disconnect", func(_ *rig, a end) func() error { return func() error { return a.Disconnect(Abrupt) } }},
		{"Reset", "QP.Close", func(r *rig, a end) func() error {
			r.must(a.Disconnect(Abrupt))
			return a.Reset
		}},
		{"Modify", "QP.Close", func(r *rig, _ end) func() error {
			idle := r.end()
			return func() error { return idle.Modify(idle.EPConfig) }
		}},
		{"Reject", "Request.Reject", func(r *rig, _ end) func() error {
			requests, params := r.listen(PSPConsumer)
			r.must(r.end().Connect(params))
			cr := r.expect(requests, ConnectionRequest).CR
			return func() error { return cr.Reject(nil) }
		}},
		{"FreePSP", "Listener.Close", func(r *rig, _ end) func() error {
			return must(r.ia.CreatePSP(0, r.evd(1, EVDCR), PSPConsumer)).Free
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			device := newHookedDevice("")
			r := rigOn(t, device, IAConfig{})
			a, _ := r.pair()
			finish := device.stall(t, c.stuckIn, c.prepare(r, a))
			_, _ = a.Query() // which needs the EP's own lock, unless it is freed
			other, _ := r.pair()
			r.must(other.Free())
			r.must(finish())
		})
	}
}

func TestAnEPKeepsWhatItUsesUntilItsQPIsClosed(t *testing.T) {
	device := newHookedDevice("")
	r := rigOn(t, device, IAConfig{})
	a := r.end()
	finish := device.stall(t, "QP.Close", a.Free)
	r.gives(pzInUse, r.pz.Free())
	r.gives(evdInUse, a.RecvEVD.Free())
	r.gives(badEP, a.Free())

	var closing sync.WaitGroup
	closing.Go(func() {
		if err := r.ia.Close(Abrupt); err != nil {
			t.Errorf("Close did not wait for the EP: %v", err)
		}
	})
	testenv.Eventually(t, "the IA to refuse calls", func() bool { return errorOf(r.ia.Query()) != nil })
	r.must(finish())
	closing.Wait()
}

func TestAStuckDeviceLeavesTheRegistryAlone(t *testing.T) {
	stuck := newHookedDevice("stuck")
	registry := registryOf(stuck, iwarp.New(iwarp.Config{}))
	open := func(name string) error {
		ia, err := registry.Open(name, IAConfig{})
		if err != nil {
			return err
		}
		return ia.Close(Graceful)
	}
	finish := stuck.stall(t, "Device.Ports", func() error { return open("stucka") })
	testenv.Must(t, open("iwarp0a"))
	testenv.Must(t, registry.Add(strings.Replace(loopbackEntry, loopback.String(), "iwarp0", 1)))
	testenv.Must(t, registry.Remove("lo"))
	testenv.Equal(t, "the number of open IAs", len(registry.Usage()), 0)
	testenv.Fails(t, registry.Remove("stucka"), ErrProviderInUse)
	testenv.Must(t, finish())
}
