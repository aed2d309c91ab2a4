package iwarp

import (
	"encoding/binary"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// The offsets are those of rdma-core's struct iwpm_wire_msg.
func TestFindsAListenerBehindThePortMapper(t *testing.T) {
	const wanted, reject = 1, 0x30
	host := netip.MustParseAddr("127.0.39.35")
	mapper, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(host, portMapperPort)))
	testenv.Must(t, err)
	testenv.CloseLater(t, mapper)
	deadline, _ := testenv.Context(t).Deadline()
	testenv.Must(t, mapper.SetDeadline(deadline))
	server := newSubject(t, Config{})
	listener, err := server.device.Listen(netip.AddrPortFrom(host, 0))
	testenv.Must(t, err)
	testenv.CloseLater(t, listener)

	message := make([]byte, 100)
	connect := func(answer byte) <-chan error {
		client, result := newSubject(t, Config{}), make(chan error, 1)
		go func() {
			_, err := client.qp.Connect(client.ctx, verbs.Route{Remote: netip.AddrPortFrom(host, wanted)}, verbs.ConnParams{})
			result <- err
		}()
		n, from, err := mapper.ReadFromUDPAddrPort(message)
		testenv.Must(t, err)
		testenv.Equal(t, "the length and the type", [2]int{n, int(message[0])}, [2]int{64, 4})
		testenv.Equal(t, "the port asked for", binary.BigEndian.Uint16(message[4:]), wanted)
		testenv.Equal(t, "the host asked for", netip.AddrFrom4([4]byte(message[32:])), host)
		message[0] |= answer
		binary.BigEndian.PutUint16(message[4:], listener.Addr().Port())
		_, err = mapper.WriteToUDPAddrPort(message[:48], from)
		testenv.Must(t, err)
		return result
	}
	testenv.Fails(t, <-connect(reject), unix.ECONNREFUSED)

	result := connect(mapAccept)
	request, err := listener.Next(server.ctx)
	testenv.Must(t, err)
	_, err = request.Accept(server.ctx, server.qp, verbs.ConnParams{})
	testenv.Must(t, err)
	testenv.Must(t, <-result)
	_, err = mapper.Read(message)
	testenv.Must(t, err)
	testenv.Equal(t, "the last type", message[0], mapAck|4)
}
