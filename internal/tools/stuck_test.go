package tools

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// A stuckDevice does not return from one kind of call until it is freed.
type stuckDevice struct {
	verbs.Device
	in    string
	freed chan struct{}
}

func (d stuckDevice) hangIn(call string) {
	if call == d.in {
		<-d.freed
	}
}

func (d stuckDevice) Listen(local netip.AddrPort) (verbs.Listener, error) {
	d.hangIn("listening")
	listener, err := d.Device.Listen(local)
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

func TestAStuckDriverFailsItsSessionAndNoOther(t *testing.T) {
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
		b := newBench(t)
		b.adapters.Set.Software = append(b.adapters.Set.Software, stuckDevice{iwarp.New(iwarp.Config{Name: "stuck0"}), c[0], freed})
		b.adapters.Set.Default = "stuck0"
		testenv.Must(t, b.adapters.Remove("good"))
		b.addGood()
		limits := session.DefaultLimits()
		limits.Patience = 2 * time.Second
		b.sessions = session.NewTable(kmsg.New(kmsg.DefaultSize, nil), limits)
		cases = append(cases, stuckCase{b, c[0], b.start(c[1])})
	}
	for _, c := range cases {
		testenv.Fails(t, c.wait(c.stuck), unix.ETIMEDOUT, "driver has been stuck for 2s in "+c.call)
		testenv.Equal(t, "whether it holds an adapter", strings.Contains(string(c.adapters.Objects()), "stuck0"), c.stuck.Tool() != KrpingName)
		bystander := c.serve("krping server,addr=HOST,port=9998,dev=iwarp0")
		testenv.Must(t, c.run("krping client,addr=HOST,port=9998,dev=iwarp0,count=1"))
		testenv.Must(t, c.wait(bystander))
	}
	close(freed)
	for _, c := range cases {
		testenv.Eventually(t, "the adapter's closing", func() bool { return len(c.adapters.Objects()) == 0 })
	}
}
