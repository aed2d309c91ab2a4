package krping

import (
	"encoding/hex"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// Servers of every release read these bytes.
func TestHelloOnTheWire(t *testing.T) {
	c := mustParse(t, someClient+"size=4k,count=258,validate,local_dma_lkey")
	testenv.Equal(t, "the hello", hex.EncodeToString(c.hello(MR, membership{Group: 7, Count: 1})),
		"4b525044"+"01"+"01"+"0019"+"00001000"+"00000102"+"03"+"0000000000000007"+"0000"+"0001"+"0000"+"0000")
	wide := mustParse(t, someClient+"bw,op=read,qps=3,warmup=1,mtu=1k,inline=0")
	testenv.Equal(t, "a hello with all", hex.EncodeToString(wide.hello(FastReg, membership{Group: 7, Index: 2, Count: 3})),
		"4b525044"+"01"+"04"+"0340"+"00000040"+"00000000"+"03"+"0000000000000007"+"0002"+"0003"+"0400"+"0001")
	testenv.Equal(t, "the welcome", hex.EncodeToString(c.welcome(krpingdPeer)), "4b525044"+"0009"+"03")
	for kind, tag := range map[noticeKind]string{goodbye: "KRPD", stopRequest: "KRPS", stoppedEndless: "KRPE", stoppedEarly: "KRPC", warmedUp: "KRPW", credit: "KRPR"} {
		message := make([]byte, messageSize)
		notice{kind, 0x0102}.encode(message)
		testenv.Equal(t, "the notice", string(message), tag+"\x00\x00\x00\x00\x00\x00\x01\x02\x00\x00\x00\x00")
	}
}

func TestServerNeedsOnlyAnAddress(t *testing.T) {
	server, client := startPair(t, "", "size=100k,count=1,validate,server_inv,read_inv,local_dma_lkey")
	bothPass(server, client)
	status := server.Status()
	testenv.Equal(t, "the server's size", status.Size, 100<<10)
	testenv.Equal(t, "the server's validating", status.Validate, true)
	testenv.Equal(t, "the server's work", strings.Join(server.spy.work, " "), "REG ReadInv SendInv Write SendInv")
}

func TestBothEndsNameAConflict(t *testing.T) {
	for _, c := range [][3]string{
		{"size=64", "size=200", "client's size is 200 and the server's is 64"},
		{"count=10", "count=5", "client's count is 5 and the server's is 10"},
		{"server_inv", "dmamr", "needs a client with mem_mode=fastreg or mw"},
		{"mem_mode=mr", "read_inv", "read_inv needs mem_mode=fastreg"},
	} {
		server, client := startPair(t, c[0], c[1])
		testenv.Fails(t, server.wait(), unix.EPROTO, c[2])
		testenv.Fails(t, client.wait(), unix.ECONNREFUSED, "rejected", c[2])
	}
	server := startOn(t, &spy{lacks: verbs.LocalDMAKey}, "server,addr=127.0.0.1")
	testenv.Fails(t, start(t, server.clientCommand("stag0")).wait(), unix.ECONNREFUSED, "iwarp0 lacks local-dma-key")
	testenv.Fails(t, server.wait(), unix.EOPNOTSUPP)
}

func TestHellosFromElsewhere(t *testing.T) {
	tail := "\x03" + strings.Repeat("\x00", 16)
	for hello, want := range map[string]string{
		"KRPD\x01": "cut short",
		"KRPD\x02\x01\x00\x00\x00\x00\x00\x40\x00\x00\x00\x01" + tail:             "upgrade the server",
		"KRPD\x01\x7f\x00\x00\x00\x00\x00\x40\x00\x00\x00\x01" + tail:             "upgrade the server",
		"KRPD\x01\x01\x80\x00\x00\x00\x00\x40\x00\x00\x00\x01" + tail:             "upgrade the server",
		"KRPD\x01\x01\x00\x00\xff\xff\xff\xff\x00\x00\x00\x01" + tail:             "out of range",
		"KRPD\x01\x01\x00\x00\x00\x00\x00\x40\x00\x00\x00\x01" + tail + " longer": "",
		"some other program's private data":                                       "",
	} {
		server := start(t, "server,addr=127.0.0.1")
		client := startOn(t, &spy{privateData: []byte(hello)}, server.clientCommand("count=1"))
		if want == "" {
			bothPass(server, client)
		} else {
			testenv.Fails(t, server.wait(), unix.EPROTO, want)
			testenv.Fails(t, client.wait(), unix.ECONNREFUSED, want)
		}
	}
}

func TestServerTellsAFailedClientFromAFinishedOne(t *testing.T) {
	flip := onNth(verbs.OpWrite, 2, func(r *verbs.SendRequest) { r.Local[0].Bytes[0] ^= 1 })
	server := startOn(t, flip, "server,addr=127.0.0.1")
	testenv.Fails(t, start(t, server.clientCommand("validate")).wait(), unix.EBADMSG)
	testenv.Fails(t, server.wait(), unix.ECONNRESET, "went away after 3 pings without finishing")

	server, client := startOldPair(t, "count=5", "count=4")
	testenv.Must(t, client.wait())
	testenv.Fails(t, server.wait(), unix.ECONNRESET, "left after 4 of 5")
}
