package tool

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// A stuckDevice does not return from the next call of one kind until it is freed.
type stuckDevice struct {
	verbs.Device
	in    string
	armed *atomic.Bool
	freed chan struct{}
}

// newStuckBench has "good", and krping's tests, on a device that is yet to be armed.
func newStuckBench(t *testing.T, limit time.Duration, in string, freed chan struct{}) (*bench, *atomic.Bool) {
	b, d := newBench(t), stuckDevice{iwarp.New(iwarp.Config{Name: "stuck0"}), in, new(atomic.Bool), freed}
	b.adapters.Set.Software, b.adapters.Set.Default = append(b.adapters.Set.Software, d), "stuck0"
	testenv.Must(t, b.adapters.Remove("good"))
	b.addGood()
	limits := session.DefaultLimits()
	limits.StuckTimeout = limit
	b.sessions = session.NewTable(kmsg.New(kmsg.DefaultSize, nil), limits)
	return b, d.armed
}

func (d stuckDevice) hangIn(call string) {
	if call == d.in && d.armed.Swap(false) {
		<-d.freed
	}
}

func (d stuckDevice) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	d.hangIn("listening")
	listener, err := d.Device.Listen(local, options...)
	return stuckListener{listener, d}, err
}

func (d stuckDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	return stuckQP{qp, d}, err
}

type stuckListener struct {
	verbs.Listener
	device stuckDevice
}

func (l stuckListener) Close() error {
	l.device.hangIn("closing a listener")
	return l.Listener.Close()
}

func (l stuckListener) Next(ctx context.Context) (verbs.Request, error) {
	request, err := l.Listener.Next(ctx)
	return stuckRequest{request, l.device}, err
}

type stuckRequest struct {
	verbs.Request
	device stuckDevice
}

func (r stuckRequest) Device() verbs.Device { return r.device }

func (r stuckRequest) Accept(ctx context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	qp, _ := with.(stuckQP)
	return r.Request.Accept(ctx, qp.QP, params)
}

type stuckQP struct {
	verbs.QP
	device stuckDevice
}

func (q stuckQP) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	q.device.hangIn("connecting")
	return q.QP.Connect(ctx, route, params)
}

func (q stuckQP) Close() error {
	q.device.hangIn("closing a QP")
	return q.QP.Close()
}

// abandoned returns the first result of a session that was taken to be stuck.
func abandoned(results ...error) error {
	for _, err := range results {
		if err != nil && strings.Contains(err.Error(), "abandoned") {
			return err
		}
	}
	return nil
}

func TestAStuckDriverFailsItsSessionAndNoOther(t *testing.T) {
	testenv.WithGrowingLimit(t, time.Second, func(limit time.Duration) error { return stuckDriverAndBystanders(t, limit) })
}

func stuckDriverAndBystanders(t *testing.T, limit time.Duration) error {
	const (
		server = "krping server,addr=HOST,port=9999,wait=0.01"
		client = "krping client,addr=HOST,port=9999,wait=0,timeout=0.01"
	)
	type stuckCase struct {
		*bench
		call  string
		stuck *session.Session
	}
	freed := make(chan struct{})
	var cases []stuckCase
	for _, c := range [][2]string{
		{"listening", server},
		{"closing a listener", server},
		{"connecting", client},
		{"closing a QP", client},
		{"closing a listener", "kdapltest -T S -D good --wait 0.01"},
		{"closing a QP", "kdapltest -T Q -s HOST -D good --wait 0"},
		{"closing a listener", "dtest -P good --wait 0.01"},
	} {
		b, armed := newStuckBench(t, limit, c[0], freed)
		armed.Store(true)
		cases = append(cases, stuckCase{b, c[0], b.start(c[1])})
	}
	defer func() {
		close(freed)
		for _, c := range cases {
			testenv.Eventually(t, "the adapter's closing", func() bool { return len(c.adapters.Objects()) == 0 })
		}
	}()
	for _, c := range cases {
		testenv.Fails(t, c.wait(c.stuck), unix.ETIMEDOUT, fmt.Sprintf("driver has been stuck for %v in %s", limit, c.call))
		testenv.Equal(t, "whether it holds an adapter", strings.Contains(string(c.adapters.Objects()), "stuck0"), c.stuck.Tool() != KrpingName)
		bystander := c.serve("krping server,addr=HOST,port=9998,dev=iwarp0")
		results := []error{c.run("krping client,addr=HOST,port=9998,dev=iwarp0,count=1"), c.wait(bystander)}
		if err := abandoned(results...); err != nil {
			return err
		}
		testenv.Must(t, errors.Join(results...))
	}
	return nil
}

func TestAStandingServerOutlivesAStuckClient(t *testing.T) {
	for _, c := range []struct{ server, client string }{
		{"krping server,addr=HOST,port=9999,persist", "krping client,addr=HOST,port=9999,dev=iwarp0,count=COUNT"},
		{"kdapltest -T S -D good", "kdapltest -T T -s HOST -D iwarp0a -i COUNT client SR server SR"},
	} {
		testenv.WithGrowingLimit(t, time.Second, func(limit time.Duration) error { return stuckClientAndAnother(t, limit, c.server, c.client) })
	}
}

func stuckClientAndAnother(t *testing.T, limit time.Duration, serverLine, clientLine string) error {
	freed := make(chan struct{})
	b, armed := newStuckBench(t, limit, "closing a QP", freed)
	server := b.serve(serverLine)
	defer func() {
		b.stop(server)
		close(freed)
		testenv.Eventually(t, "the adapters' closing", func() bool { return len(b.adapters.Objects()) == 0 })
	}()
	client := b.start(strings.Replace(clientLine, "COUNT", "2000000000", 1))
	testenv.Eventually(t, "an iteration", func() bool { return client.Progress().Iterations > 0 })
	child := b.sessions.ByID(client.ID() + 1)
	armed.Store(true)
	client.Stop(session.ErrStopRequested)
	testenv.Fails(t, b.wait(child), unix.ETIMEDOUT, fmt.Sprintf("stuck for %v in closing a QP", limit))

	second := b.start(strings.Replace(clientLine, "COUNT", "1", 1))
	results := []error{b.wait(second), b.wait(b.sessions.ByID(second.ID() + 1))}
	if err := abandoned(results...); err != nil {
		return err
	}
	testenv.Must(t, errors.Join(results...))
	b.stop(server)
	testenv.Fails(t, server.Err(), unix.ETIMEDOUT, "1 of 2 clients failed")
	if server.Tool() != KrpingName {
		testenv.Equal(t, "the adapters that the stuck job may yet use", strings.Count(string(b.adapters.Objects()), "stuck0"), 2)
	}
	return nil
}
