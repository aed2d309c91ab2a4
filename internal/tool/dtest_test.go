package tool

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs/ibverbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestDtestFindsWrongData(t *testing.T) {
	for _, c := range []struct {
		args           string
		flips          int
		server, client unix.Errno
		says           string
	}{
		{"-b 77 -B 3", 60, unix.EBADMSG, unix.ECONNRESET, "in the write phase: data mismatch! offset 60 of 77: expected 62 62 62 62 62 62 62 62, got 22"},
		{"-b 77 -B 3 -u", 60, unix.EBADMSG, unix.ECONNRESET, "in the ping phase: ping 0: data mismatch! offset 60"},
		{"-D -b 77", 60, unix.ECONNRESET, unix.EBADMSG, "in round 1 of size 77: data mismatch! offset 60 of 77: expected 00 00 00 00 00 00 00 00, got 40"},
	} {
		t.Run(c.args, func(t *testing.T) {
			b := newBench(t)
			b.bad.corrupts, b.bad.flips = 77, c.flips
			b.bad.sparesWrites = strings.Contains(c.says, "ping 0")
			s := b.serve("dtest -P good " + c.args)
			testenv.Equal(t, "the client's errno", errno.Of(b.run("dtest -P bad0a -h HOST "+c.args)), c.client)
			testenv.Equal(t, "the server's errno", errno.Of(b.wait(s)), c.server)
			testenv.Contains(t, b.logged(), c.says)
			testenv.Equal(t, "the number of FAILED lines", strings.Count(b.logged(), ": DAPL Test Complete. FAILED\n"), 2)
		})
	}
}

func TestDtestEndsThatDisagreeSaySo(t *testing.T) {
	b := newBench(t)
	for args, want := range map[string]string{
		"-B 1": "-B 1", "-u": "-u -B 1000", "-w": "-w -B 1000", "-D -a": "-W -D -a -B 1000", "-W -i 2": "-W -i 2 -B 1000",
	} {
		s, says := b.serve("dtest -P good -b 8"), "the client has "+want+" and the server has -B 1000"
		testenv.Fails(t, b.run("dtest -h HOST -b 8 "+args), unix.ECONNREFUSED, says)
		testenv.Fails(t, b.wait(s), unix.EPROTO, says)
	}
}

func TestLostDisconnectEndsInATimeout(t *testing.T) {
	b := newBench(t)
	b.bad.lingers = make(chan struct{})
	defer close(b.bad.lingers)
	s := b.serve("dtest -P good -b 8 -B 1 -w --timeout 2")
	b.start("dtest -P bad0a -h HOST -b 8 -B 1 -w")
	testenv.Fails(t, b.wait(s), unix.ETIMEDOUT, "the disconnect event never came")
}

func TestAnnouncement(t *testing.T) {
	b := newBench(t)
	s := b.serve("dtest -P good -W -B 1")
	// This caller never connects, which must not use the server up.
	conn, err := net.Dial("tcp", netip.AddrPortFrom(b.addr, 15828).String())
	testenv.Must(t, err)
	testenv.CloseLater(t, conn)
	announced := make([]byte, 128)
	_, err = io.ReadFull(conn, announced)
	testenv.Must(t, err)
	ip := b.addr.As4()
	testenv.Contains(t, string(announced), fmt.Sprintf("0000:00000000:00000000:%02x%02x%02x7f:good\x00", ip[3], ip[2], ip[1]))

	client := b.start("dtest -P nonesuch -h HOST -W -B 1")
	testenv.Must(t, b.wait(client))
	testenv.Equal(t, "the client's adapter", client.Result().Adapter, "good")
	testenv.Must(t, b.wait(s))
}

func TestServerCannotMoveAClientOffItsNIC(t *testing.T) {
	b := newBench(t, ibverbs.Entry{Name: "nic0", Device: iwarp.New(iwarp.Config{Name: "nic0"})})
	s := b.serve("dtest -P good -W -B 1")
	client := b.start("dtest -P nic0a -h HOST -W -B 1")
	testenv.Must(t, b.wait(client))
	testenv.Equal(t, "the client's device", client.Result().Device, "nic0")
	testenv.Must(t, b.wait(s))
}
