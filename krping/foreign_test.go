package krping

// Peers that are not krpingd: the module, rping, and programs that are neither.

import (
	"io"
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// connectAndLeave does all that the module's fr client does on the wire.
func connectAndLeave(t *testing.T, server *started) {
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(server.addr()))
	testenv.Must(t, err)
	_, err = conn.Write([]byte("MPA ID Req Frame\x10\x02\x00\x04\x00\x01\x00\x01"))
	testenv.Must(t, err)
	_, err = io.ReadFull(conn, make([]byte, 24))
	testenv.Must(t, err)
	testenv.Must(t, conn.Close())
}

func TestModulesFRClient(t *testing.T) {
	server := start(t, "server,addr=127.0.0.1,fr")
	connectAndLeave(t, server)
	testenv.Must(t, server.wait())

	server = start(t, "server,addr=127.0.0.1")
	connectAndLeave(t, server)
	testenv.Fails(t, server.wait(), unix.ECONNRESET, "needs a server with fr")

	server, _ = startOldPair(t, "fr", "count=1")
	testenv.Fails(t, server.wait(), unix.EPROTO, "is the client's test fr too?")
}

func TestServerWithNoSizeTakesItsClients(t *testing.T) {
	for _, test := range []string{"", "rlat", "wlat", "bw"} {
		server, client := startOldPair(t, test, test+",size=4096,count=3")
		bothPass(server, client)
		testenv.Equal(t, "the server's size in "+test, server.Status().Size, 4096)
	}
}

func TestPerftestIsNamed(t *testing.T) {
	for _, test := range []string{"", "bw"} {
		server := start(t, "server,addr=127.0.0.1,"+test)
		device := onNth(verbs.OpSend, 0, func(r *verbs.SendRequest) { copy(r.Local[0].Bytes, append([]byte("6.06"), make([]byte, 12)...)) })
		device.privateData = []byte{}
		startOn(t, device, server.clientCommand(test+",count=1"))
		testenv.Fails(t, server.wait(), unix.EPROTO, "the peer looks like perftest 6.06")
	}
}

func TestSilentListenerIsNoDroppedSYN(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	testenv.CloseLater(t, listener)
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	testenv.Fails(t, start(t, "client,addr=127.0.0.1,timeout=1,port="+port).wait(), unix.ETIMEDOUT, "TCP connected, but the MPA request got no reply")
}
