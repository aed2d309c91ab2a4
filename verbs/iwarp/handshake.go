package iwarp

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// negotiated is what a handshake agreed.
type negotiated struct {
	verbs.ConnInfo
	responder bool
	// rtr is the ready-to-receive message of peer-to-peer mode, or 0.
	rtr wire.RTR
}

// requestFor never asks for 0 Reads, which breaks rping and the krping module.
func requestFor(kind Handshake, params verbs.ConnParams) wire.Handshake {
	request := wire.Handshake{
		Revision: 2, Enhanced: true, CRC: params.CRC, PrivateData: params.PrivateData,
		IRD: uint16(max(params.IRD, 1)), ORD: uint16(max(params.ORD, 1)),
	}
	switch kind {
	case Revision1:
		request.Revision, request.Enhanced = 1, false
	case PeerToPeer:
		request.PeerToPeer, request.RTR = true, wire.RTRRead // offered a Write too, cxgb4 names the Read and awaits the Write
	case Revision2:
	}
	return request
}

// agree gives the initiator's parameters, or the cause with which it must terminate.
func agree(request, reply wire.Handshake) (negotiated, wire.Cause) {
	t := negotiated{ConnInfo: verbs.ConnInfo{
		PrivateData: reply.PrivateData, CRC: request.CRC || reply.CRC,
		IRD: int(request.IRD), ORD: int(request.ORD),
	}}
	if !request.Enhanced || !reply.Enhanced {
		return t, wire.NoCause
	}
	t.ORD = min(t.ORD, int(reply.IRD))
	if reply.ORD != wire.Unnegotiated {
		t.IRD = max(t.IRD, int(reply.ORD))
	}
	if t.IRD > soft.MaxReads {
		return t, wire.CauseTooLittleIRD
	}
	if reply.PeerToPeer {
		t.rtr = preferredRTR(request.RTR & reply.RTR)
		if t.rtr == 0 {
			return t, wire.CauseNoCommonRTR
		}
	}
	return t, wire.NoCause
}

func preferredRTR(offered wire.RTR) wire.RTR {
	for _, kind := range [...]wire.RTR{wire.RTRWrite, wire.RTRRead, wire.RTRSend} {
		if offered&kind != 0 {
			return kind
		}
	}
	return 0
}

// replyTo answers in the request's own revision and form, as siw demands, and gives the
// responder's parameters.
func replyTo(request wire.Handshake, params verbs.ConnParams) (wire.Handshake, negotiated) {
	t := negotiated{responder: true, ConnInfo: verbs.ConnInfo{
		PrivateData: request.PrivateData, CRC: request.CRC || params.CRC,
		IRD: max(params.IRD, 1), ORD: min(max(params.ORD, 1), soft.MaxReads),
	}}
	reply := wire.Handshake{
		Reply: true, Revision: request.Revision, Enhanced: request.Enhanced, CRC: t.CRC,
		PrivateData: params.PrivateData, IRD: wire.Unnegotiated, ORD: wire.Unnegotiated,
	}
	if !request.Enhanced {
		return reply, t
	}
	if request.ORD != wire.Unnegotiated {
		t.IRD = max(t.IRD, min(int(request.ORD), soft.MaxReads))
		reply.IRD = uint16(t.IRD)
	}
	if request.IRD != wire.Unnegotiated {
		t.ORD = min(t.ORD, int(request.IRD))
		reply.ORD = uint16(t.ORD)
	}
	if request.PeerToPeer {
		t.rtr = cmp.Or(preferredRTR(request.RTR), wire.RTRWrite)
		reply.PeerToPeer, reply.RTR = true, t.rtr
	}
	return reply, t
}

// errNoHandshake means that the peer closed the connection before the first byte of its frame.
var errNoHandshake = errno.New(unix.ECONNREFUSED, "the peer closed the connection in the MPA handshake")

// readHandshake reads exactly one frame, because FPDUs may follow it.
func readHandshake(conn net.Conn, wantReply bool) (wire.Handshake, error) {
	frame := make([]byte, wire.HandshakeHeaderLen)
	if n, err := io.ReadFull(conn, frame); n == 0 && (errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET)) {
		return wire.Handshake{}, errNoHandshake
	} else if err != nil {
		return wire.Handshake{}, notIWARP(err)
	}
	length, err := wire.HandshakeLen(frame)
	if err != nil {
		return wire.Handshake{}, notIWARP(err)
	}
	frame = append(frame, make([]byte, length-len(frame))...)
	if _, err := io.ReadFull(conn, frame[wire.HandshakeHeaderLen:]); err != nil {
		return wire.Handshake{}, notIWARP(err)
	}
	handshake, err := wire.ParseHandshake(frame)
	if err == nil && handshake.Reply != wantReply {
		err = errors.New("its MPA frame is of the wrong kind")
	}
	if err != nil {
		return wire.Handshake{}, notIWARP(err)
	}
	return handshake, nil
}

func notIWARP(err error) error {
	if errors.Is(err, unix.ETIMEDOUT) {
		return errno.New(unix.ETIMEDOUT, "the peer's host stopped answering in the MPA handshake")
	}
	return errno.Errorf(unix.EPROTO, "the peer does not speak iWARP: %w", err)
}

// interruptOn makes I/O on conn fail once ctx ends, until stop is called.
func interruptOn(ctx context.Context, conn net.Conn) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(0, 1)) })
}
