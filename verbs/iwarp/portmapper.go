package iwarp

// An iWARP NIC shares its address with the host's TCP. So rdma-core's port mapper, iwpmd, moves each of
// its listeners to a free TCP port, and tells that to whoever asks on UDP:
//
//  1. The client sends a request with the port that it wants.
//  2. The mapper answers with an accept that has the TCP port in its place, or with a reject.
//  3. The client acknowledges an accept, or the mapper would repeat it.

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
)

const (
	portMapperPort = 3935
	// portMapperWait counts only where a firewall hides that there is no mapper.
	portMapperWait = 200 * time.Millisecond

	// The types of message, in bits 4 and 5 of the first byte. The IP version is below them.
	mapRequest, mapAccept, mapAck = 0x00, 0x10, 0x20
	mapTypeMask                   = 0x30
)

// A mapMessage is big-endian. An IPv4 address fills the start of its field.
type mapMessage struct {
	Kind, _                                  uint8
	MappedClientPort, ServerPort, ClientPort uint16
	Handle                                   uint64
	Client, Server                           [16]byte
}

// askPortMapper returns the TCP port of the listener at the end of route, if its host has a mapper that knows one.
func askPortMapper(ctx context.Context, route verbs.Route) (port uint16, found bool) {
	ctx, cancel := context.WithTimeout(ctx, portMapperWait)
	defer cancel()
	var dialer net.Dialer
	conn, err := dialer.DialUDP(ctx, "udp", netip.AddrPortFrom(route.Source, 0), netip.AddrPortFrom(route.Remote.Addr(), portMapperPort))
	if err != nil {
		return 0, false
	}
	defer func() { _ = conn.Close() }()
	defer interruptOn(ctx, conn)()

	local := inet.AddrPortOf(conn.LocalAddr())
	request := mapMessage{
		Kind: mapRequest | 6, ServerPort: route.Remote.Port(), ClientPort: local.Port(), MappedClientPort: local.Port(), Handle: soft.Unpredictable(),
	}
	if local.Addr().Is4() {
		request.Kind = mapRequest | 4
	}
	copy(request.Client[:], local.Addr().AsSlice())
	copy(request.Server[:], route.Remote.Addr().AsSlice())
	// Only a request has the client's mapped address, at its end.
	question, _ := binary.Append(nil, binary.BigEndian, request) // it has a fixed size
	_, _ = conn.Write(append(question, request.Client[:]...))    // or else the read fails

	var answer mapMessage
	if binary.Read(conn, binary.BigEndian, &answer) != nil || answer.Handle != request.Handle || answer.Kind&mapTypeMask != mapAccept {
		return 0, false
	}
	answer.Kind = answer.Kind&^mapTypeMask | mapAck
	_ = binary.Write(conn, binary.BigEndian, answer) // a courtesy
	return answer.ServerPort, answer.ServerPort != 0
}
