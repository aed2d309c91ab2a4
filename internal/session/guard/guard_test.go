package guard

import (
	"context"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var anyPort = netip.MustParseAddrPort("127.0.0.1:0")

// A recorder is a session that notes each watched call as it returns.
type recorder struct {
	guest   bool
	watched []string
}

func (r *recorder) IsGuest() bool { return r.guest }

func (*recorder) Connecting(verbs.ConnParams)            {}
func (*recorder) Connected(verbs.Device, verbs.ConnInfo) {}

func (r *recorder) Watch(_ context.Context, doing string) func() {
	return func() { r.watched = append(r.watched, doing) }
}

func (r *recorder) saw(t *testing.T, want ...string) {
	t.Helper()
	if !slices.Equal(r.watched, want) {
		t.Errorf("the calls watched are %q, want %q", r.watched, want)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func deviceOf(g *Guard, session Session) verbs.Device {
	return g.Wrap(iwarp.New(iwarp.Config{}), session)
}

func configOn(d verbs.Device) verbs.QPConfig {
	queue := must(d.CreateCQ(1))
	return verbs.QPConfig{PD: must(d.CreatePD()), SendCQ: queue, RecvCQ: queue, SendDepth: 1}
}

func TestSessionsShareTheMemory(t *testing.T) {
	const limit = 100_000
	g := New(limit, 0)
	first, second := deviceOf(g, new(recorder)), deviceOf(g, new(recorder))
	most := must(first.Alloc(limit - 100))
	testenv.Fails(t, errorOf(second.Alloc(101)), unix.EAGAIN, "101 bytes more", "--max-memory", "99900 are in use")
	testenv.Fails(t, errorOf(second.CreateQP(configOn(second))), unix.EAGAIN)
	testenv.Must(t, most.Close())
	_ = most.Close() // which must not give it back twice
	testenv.Fails(t, errorOf(second.Alloc(limit+1)), unix.EAGAIN)

	testenv.Fails(t, errorOf(second.Alloc(-1)), unix.EINVAL)
	testenv.Fails(t, errorOf(second.CreateQP(verbs.QPConfig{SendDepth: 1})), unix.EINVAL)
	testenv.Must(t, must(second.CreateQP(configOn(second))).Close())
	testenv.Equal(t, "the bytes in use after failures and closes", g.memory.used.Load(), 0)
}

func TestListenersAreCounted(t *testing.T) {
	d := deviceOf(New(1<<20, 2), new(recorder))
	first := must(d.Listen(anyPort))
	testenv.Fails(t, errorOf(d.Listen(first.Addr())), unix.EADDRINUSE)
	testenv.CloseLater(t, must(d.Listen(anyPort)))
	testenv.Fails(t, errorOf(d.Listen(anyPort)), unix.EAGAIN, "limit of 2 listeners")
	testenv.Must(t, first.Close())
	testenv.CloseLater(t, must(d.Listen(anyPort)))
}

func TestOnlyAGuestIsKeptFromPrivilegedPorts(t *testing.T) {
	open := firstOpenPort()
	testenv.Must(t, checkPort(0, true))
	testenv.Must(t, checkPort(open, true))
	if open < 2 {
		t.Skip("no port needs privilege on this machine")
	}
	testenv.Must(t, checkPort(open-1, false))
	d := deviceOf(New(0, 1), &recorder{guest: true})
	testenv.Fails(t, errorOf(d.Listen(netip.AddrPortFrom(anyPort.Addr(), open-1))), unix.EACCES)
}

func TestEachCallIsWatchedForItsOwnSession(t *testing.T) {
	ctx, g := testenv.Context(t), New(1<<20, 1)
	var client, server, child recorder
	l := must(deviceOf(g, &server).Listen(anyPort))
	d := deviceOf(g, &client)
	active, route := must(d.CreateQP(configOn(d))), must(d.Resolve(ctx, netip.Addr{}, l.Addr()))
	connected := make(chan error)
	go func() { connected <- errorOf(active.Connect(ctx, route, verbs.ConnParams{})) }()

	r := HandOver(must(l.Next(ctx)), &child)
	passive := must(r.Device().CreateQP(configOn(r.Device())))
	must(r.Accept(ctx, passive, verbs.ConnParams{}))
	testenv.Must(t, <-connected)
	testenv.Fails(t, r.Reject(nil), unix.EINVAL)
	active.Disconnect()
	testenv.Must(t, active.Close())
	testenv.Must(t, passive.Close())
	testenv.Must(t, l.Close())

	client.saw(t, "finding a route", "connecting", "disconnecting", "closing a QP")
	server.saw(t, "listening", "closing a listener")
	child.saw(t, "accepting", "rejecting", "closing a QP")
}

func TestANilGuardWrapsNothing(t *testing.T) {
	var none *Guard
	d := iwarp.New(iwarp.Config{})
	testenv.Equal(t, "the device", none.Wrap(d, new(recorder)), d)
}
