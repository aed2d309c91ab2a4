package krping

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

var errStop = errors.New("stopped by the test")

// onNth returns a meddler that changes the nth request of one kind, counting from 0.
func onNth(op verbs.Opcode, n int, change func(*verbs.SendRequest)) *spy {
	return &spy{meddle: func(request *verbs.SendRequest) {
		if request.Op == op {
			n--
			if n == -1 {
				change(request)
			}
		}
	}}
}

func TestWrongDataIsAMismatch(t *testing.T) {
	t.Run("in the echo", func(t *testing.T) {
		flip := onNth(verbs.OpWrite, 2, func(r *verbs.SendRequest) { r.Local[0].Bytes[20] ^= 1 })
		server := startOn(t, flip, "server,addr=127.0.0.1,count=5")
		client := start(t, server.clientCommand("count=5,validate"))
		testenv.Fails(t, client.wait(), unix.EBADMSG, "data mismatch! ping 2, offset 20 of 64: expected 4a", "got 4b")
		testenv.Fails(t, server.wait(), unix.ECONNRESET, "left after 3 of 5 pings")
	})
	t.Run("in the source", func(t *testing.T) {
		server := start(t, "server,addr=127.0.0.1,validate")
		flip := onNth(verbs.OpFastRegister, 2, func(r *verbs.SendRequest) { r.Local[0].Bytes[0] = 'X' })
		client := startOn(t, flip, server.clientCommand("count=5"))
		testenv.Fails(t, server.wait(), unix.EBADMSG, "ping 1, offset 0")
		testenv.Fails(t, client.wait(), unix.ECONNRESET, "ping 1, waiting for the server to read")
	})
	t.Run("part of a ping that never came, where it is like the last", func(t *testing.T) {
		cut := func(r *verbs.SendRequest) { r.Local[0].Bytes = r.Local[0].Bytes[:200] }
		server := startOn(t, onNth(verbs.OpWrite, 10, cut), "server,addr=127.0.0.1,size=4k")
		testenv.Fails(t, start(t, server.clientCommand("count=11,size=4k,validate")).wait(), unix.EBADMSG, "ping 10, offset 200")
		server = startOn(t, onNth(verbs.OpRead, 10, cut), "server,addr=127.0.0.1,size=4k,validate")
		start(t, server.clientCommand("count=11,size=4k"))
		testenv.Fails(t, server.wait(), unix.EBADMSG, "ping 10, offset 200")
	})
	t.Run("an echo that never came", func(t *testing.T) {
		server := startOn(t, onNth(verbs.OpWrite, 1, func(r *verbs.SendRequest) { r.Local = nil }), "server,addr=127.0.0.1")
		testenv.Fails(t, start(t, server.clientCommand("count=2,size=1,validate")).wait(), unix.EBADMSG, "ping 1")
	})
}

func TestEndsThatDisagreeSayWhyWithoutAHello(t *testing.T) {
	server, client := startOldPair(t, "size=64", "size=200")
	testenv.Fails(t, server.wait(), unix.EPROTO, "client's size is 200 and this server's is 64")
	testenv.Fails(t, client.wait(), unix.ECONNRESET, "size less than 200")

	server, client = startOldPair(t, "", "server_inv")
	testenv.Fails(t, client.wait(), unix.EPROTO, "give it server_inv too")
	testenv.Fails(t, server.wait(), unix.ECONNRESET, "waiting for the sink advert")

	server, client = startOldPair(t, "server_inv", "mem_mode=mr")
	testenv.Fails(t, client.wait(), unix.EPROTO, "needs a client with mem_mode=fastreg or mw")
	testenv.Fails(t, server.wait(), unix.EPROTO, "cannot be invalidated")
}

func TestBadMessages(t *testing.T) {
	for name, c := range map[string]struct {
		nth    int
		change func(*verbs.SendRequest)
		want   string
	}{
		"short":        {0, func(r *verbs.SendRequest) { r.Local[0].Bytes = r.Local[0].Bytes[:15] }, "Received bogus data, size 15"},
		"bad key":      {0, func(r *verbs.SendRequest) { r.Local[0].Bytes[11]++ }, "remote access error"},
		"no length":    {0, func(r *verbs.SendRequest) { r.Local[0].Bytes[15] = 0 }, "offers 0 bytes and so is no advert"},
		"smaller sink": {1, func(r *verbs.SendRequest) { r.Local[0].Bytes[15] = 9 }, "sink has 9 bytes and its source has 64"},
	} {
		t.Run(name, func(t *testing.T) {
			server := start(t, "server,addr=127.0.0.1")
			client := startOn(t, onNth(verbs.OpSend, c.nth, c.change), server.clientCommand("count=1"))
			testenv.Fails(t, server.wait(), unix.EPROTO, c.want)
			testenv.Equal(t, "the client's passing", client.wait() == nil, false)
		})
	}
}

// freePort is on an address that no other test uses, so that nothing takes it in the meantime.
func freePort(t *testing.T) string {
	addr := netip.MustParseAddr("127.0.7.1")
	listener, err := iwarp.New(iwarp.Config{}).Listen(netip.AddrPortFrom(addr, 0))
	testenv.Must(t, err)
	testenv.Must(t, listener.Close())
	return fmt.Sprintf("addr=%v,port=%d", addr, listener.Addr().Port())
}

func TestClientFindsALateServer(t *testing.T) {
	where := freePort(t)
	client := start(t, "client,count=1,debug,wait=100,"+where)
	testenv.Eventually(t, "a refusal", func() bool {
		client.mu.Lock()
		defer client.mu.Unlock()
		return strings.Contains(strings.Join(client.lines, "\n"), "cma_event type 8 ")
	})
	bothPass(start(t, "server,"+where), client)
}

func TestCannotStart(t *testing.T) {
	testenv.Fails(t, start(t, "client,wait=0,"+freePort(t)).wait(), unix.ECONNREFUSED, "is a server listening")
	testenv.Fails(t, start(t, "client,wait=0.02,"+freePort(t)).wait(), unix.ECONNREFUSED, "tried for 20ms")
	testenv.Fails(t, start(t, "server,wait=0.01,addr=127.0.0.1").wait(), unix.ETIMEDOUT, "no client came")
	testenv.Fails(t, start(t, "server,addr=203.0.113.1").wait(), unix.EADDRNOTAVAIL, "one of this machine's")

	first := start(t, "server,addr=127.0.0.1")
	testenv.Fails(t, start(t, first.clientCommand("server")).wait(), unix.EADDRINUSE, first.addr().String())
}

func TestDeviceThatLacksAFeature(t *testing.T) {
	const all = ^verbs.Features(0)
	for _, option := range []string{"mem_mode=fastreg", "mem_mode=mw", "server_inv", "read_inv", "local_dma_lkey", "crc"} {
		for _, role := range []string{"server,", "client,"} {
			err := startOn(t, &spy{lacks: all}, role+option+","+freePort(t)).wait()
			testenv.Fails(t, err, unix.EOPNOTSUPP, option, "device iwarp0 lacks")
		}
	}
	server := startOn(t, &spy{lacks: all}, "server,addr=127.0.0.1")
	client := startOn(t, &spy{lacks: all}, server.clientCommand("count=1"))
	bothPass(server, client)
	testenv.Equal(t, "the default mode", client.Status().MemMode, MR)
}

// stalling returns a device whose nth Send waits for the end of the test, and says when it has begun to.
func stalling(t *testing.T, n int) (*spy, <-chan struct{}) {
	stalled := make(chan struct{})
	return onNth(verbs.OpSend, n, func(*verbs.SendRequest) {
		close(stalled)
		<-t.Context().Done()
	}), stalled
}

func TestSilentPeerTimesOut(t *testing.T) {
	t.Run("in the handshake", func(t *testing.T) {
		deaf, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		testenv.Must(t, err)
		testenv.CloseLater(t, deaf)
		_, port, _ := strings.Cut(deaf.Addr().String(), ":")
		testenv.Fails(t, start(t, "client,timeout=0.2,addr=127.0.0.1,port="+port).wait(), unix.ETIMEDOUT, "no answer")
	})
	t.Run("server", func(t *testing.T) {
		device, _ := stalling(t, 0)
		server := startOn(t, device, "server,addr=127.0.0.1")
		testenv.Fails(t, start(t, server.clientCommand("timeout=0.3,poll")).wait(), unix.ETIMEDOUT, "no answer from the peer in 300ms")
	})
	t.Run("client", func(t *testing.T) {
		server := start(t, "server,addr=127.0.0.1,timeout=0.3")
		device, _ := stalling(t, 1)
		startOn(t, device, server.clientCommand(""))
		testenv.Fails(t, server.wait(), unix.ETIMEDOUT, "ping 0, waiting for the")
	})
}

func TestStopping(t *testing.T) {
	pinging := func(s Status) bool { return s.Iterations > 0 }
	t.Run("an endless client passes, and so does its server", func(t *testing.T) {
		for range 20 {
			server, client := startPair(t, "", "")
			client.until("a ping", pinging)
			client.cancel(errStop)
			bothPass(server, client)
			testenv.Equal(t, "the server's pings", server.Status().Iterations, client.Status().Iterations)
		}
	})
	t.Run("a counted client does not", func(t *testing.T) {
		server, client := startPair(t, "", "count=2000000000")
		client.until("a ping", pinging)
		client.cancel(errStop)
		testenv.Fails(t, client.wait(), errStop)
		testenv.Must(t, server.wait())
	})
	t.Run("a server leaves its client in mid-test", func(t *testing.T) {
		server, client := startPair(t, "", "")
		server.until("a ping", pinging)
		server.cancel(errStop)
		testenv.Must(t, server.wait())
		testenv.Fails(t, client.wait(), unix.ECONNRESET)
	})
	t.Run("an endless test whose peer has hung does not pass", func(t *testing.T) {
		device, stalled := stalling(t, 5)
		client := start(t, startOn(t, device, "server,addr=127.0.0.1").clientCommand(""))
		<-stalled
		server := start(t, "server,addr=127.0.0.1")
		device, stalled = stalling(t, 5)
		startOn(t, device, server.clientCommand(""))
		<-stalled
		client.cancel(errStop)
		server.cancel(errStop)
		testenv.Fails(t, client.wait(), errStop, "ping 2", "did not answer within a second")
		testenv.Fails(t, server.wait(), errStop, "ping 2", "did not answer within a second")
	})
	t.Run("before any ping", func(t *testing.T) {
		listening, connecting := start(t, "server,addr=127.0.0.1"), start(t, "client,wait=100,"+freePort(t))
		listening.addr()
		device, stalled := stalling(t, 0)
		waiting := start(t, startOn(t, device, "server,addr=127.0.0.1").clientCommand("timeout=0"))
		<-stalled
		for _, s := range []*started{listening, connecting, waiting} {
			s.cancel(errStop)
			testenv.Fails(t, s.wait(), errStop)
		}
	})
}

func TestSecondClientIsRefusedAndHarmsNothing(t *testing.T) {
	server, client := startPair(t, "validate", "validate")
	client.until("a ping", func(s Status) bool { return s.Iterations > 0 })
	testenv.Fails(t, start(t, server.clientCommand("wait=0")).wait(), unix.ECONNREFUSED)
	client.cancel(errStop)
	bothPass(server, client)
}

func TestATestRunsOnce(t *testing.T) {
	server, client := startPair(t, "", "count=1")
	bothPass(server, client)
	testenv.Fails(t, client.Run(context.Background(), Env{Device: client.spy.choose}), unix.EINVAL, "run already")
}
