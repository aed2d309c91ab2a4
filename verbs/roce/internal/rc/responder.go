package rc

// The life of the peer's request:
//
//  1. handleRequest lets through only the packet that is due. A gap draws one NAK, and a repeat an ACK.
//  2. apply checks it and places its payload. A Read joins the queue of responses.
//  3. response.go sends the responses, and behind them one acknowledgement for all that has come.

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// notReady asks the peer to try again in 1.28 ms.
const notReady = wire.NAKNotReady | 14

type responder struct {
	expected wire.PSN
	messages uint32

	// The Send or the Write in hand, if kind is not 0.
	kind           wire.Kind
	target         verbs.Remote
	length, placed int

	responses provider.Ring[response]
	// atomics has the answers to the last IRD of them, which is all that the peer can ask for again.
	atomics provider.Ring[response]
	// owed, unless 0, is the acknowledgement to send. After a NAK, nakSent is set until expected comes.
	owed                 wire.Syndrome
	nakSent, wasNotReady bool
	// refusal becomes the connection's error once its NAK has gone.
	refusal *refusal

	owesCNP bool
	nextCNP time.Duration
}

// A refusal is a request that ends the connection.
type refusal struct {
	syndrome wire.Syndrome
	psn      wire.PSN
	err      error
}

func (c *Conn) refuse(syndrome wire.Syndrome, format string, args ...any) {
	c.owed, c.refusal = syndrome, &refusal{syndrome, c.expected, errno.New(unix.EPROTO, fmt.Sprintf(format, args...))}
}

// InMessage reports whether the peer has sent only part of one.
func (c *Conn) InMessage() bool { return c.kind != 0 }

func (c *Conn) handleRequest(h *wire.Header, payload []byte) {
	switch ahead := h.PSN.Sub(c.expected); {
	case c.refusal != nil:
	case ahead > 0:
		c.counters.OutOfSequence++
		if !c.nakSent {
			c.owed, c.nakSent = wire.NAKSequence, true
		}
	case ahead < 0:
		c.counters.Duplicates++
		switch {
		case h.Opcode == wire.ReadRequest:
			c.repeatRead(h)
		case h.Opcode.Kind() == wire.KindAtomic:
			c.repeatAtomic(h)
		case c.owed == 0:
			c.owed = wire.ACK
		}
	default:
		c.nakSent, c.wasNotReady = false, false
		if c.owed != 0 {
			c.owed = wire.ACK // a NAK that has yet to go is out of date
		}
		c.apply(h, payload)
	}
}

func (c *Conn) apply(h *wire.Header, payload []byte) {
	op, kind := h.Opcode, h.Opcode.Kind()
	switch {
	case op.IsFirst() && c.kind != 0 || !op.IsFirst() && c.kind != kind:
		c.refuse(wire.NAKInvalidRequest, "the peer sent opcode %#x where it cannot follow the packet before", uint8(op))
	case len(payload) > c.MTU || !op.IsLast() && len(payload) != c.MTU:
		c.refuse(wire.NAKInvalidRequest, "the peer sent a packet of %d bytes, and the MTU is %d", len(payload), c.MTU)
	case kind == wire.KindAtomic:
		c.performAtomic(h)
	case kind == wire.KindRead:
		c.beginRead(h)
	case (kind == wire.KindSend || op.HasImmediate()) && c.qp.CurrentReceive() == nil:
		c.owed, c.nakSent, c.wasNotReady = notReady, true, true
	case kind == wire.KindSend && c.placeSend(h, payload), kind == wire.KindWrite && c.placeWrite(h, payload):
		c.expected, c.kind, c.placed = c.expected.Add(1), kind, c.placed+len(payload)
		if op.IsLast() {
			c.kind, c.placed, c.messages = 0, 0, c.messages+1
		}
		if h.AckRequest {
			c.owed = wire.ACK
		}
	}
}

func (c *Conn) placeSend(h *wire.Header, payload []byte) bool {
	receive, length := c.qp.CurrentReceive(), c.placed+len(payload)
	if length > receive.Capacity {
		receive.Status = verbs.LocalLengthError
		c.refuse(wire.NAKInvalidRequest, "the peer sent a message longer than the receive of %d bytes", receive.Capacity)
		return false
	}
	if denial := c.qp.PD.Scatter(receive.Local, c.placed, payload); denial != soft.Allowed {
		receive.Status = verbs.LocalProtectionError
		c.refuse(wire.NAKRemoteOperation, "the local key of a receive %v", denial)
		return false
	}
	if h.Opcode.Invalidates() {
		if denial := c.qp.InvalidateForPeer(verbs.Key(h.Key)); denial != soft.Allowed {
			receive.Status = verbs.RemoteInvalidRequest
			c.refuse(wire.NAKInvalidRequest, "refused the peer's Send with Invalidate: key %#x %v", h.Key, denial)
			return false
		}
	}
	if h.Opcode.IsLast() {
		c.qp.FinishReceive(verbs.Completion{Length: length, Invalidated: verbs.Key(h.Key), SendImmediate: h.Opcode.HasImmediate(), Immediate: h.Immediate})
	}
	return true
}

func (c *Conn) placeWrite(h *wire.Header, payload []byte) bool {
	if h.Opcode.IsFirst() {
		c.target, c.length = verbs.Remote{Addr: h.Addr, Key: verbs.Key(h.Key)}, int(h.Length)
	}
	left := c.length - c.placed
	if len(payload) > left || h.Opcode.IsLast() != (len(payload) == left) {
		c.refuse(wire.NAKInvalidRequest, "the packets of the peer's Write do not add up to its %d bytes", c.length)
		return false
	}
	if left > 0 {
		c.qp.PD.Hold()
		memory, denial := c.qp.Remote(c.target.Add(c.placed), left, verbs.RemoteWrite)
		copy(memory, payload)
		c.qp.PD.Release()
		if denial != soft.Allowed {
			c.refuse(wire.NAKRemoteAccess, "refused the peer's Write of %d bytes at %#x: key %#x %v", c.length, c.target.Addr, c.target.Key, denial)
			return false
		}
	}
	if h.Opcode.HasImmediate() {
		c.qp.FinishReceive(verbs.Completion{Length: c.length, HasImmediate: true, Immediate: h.Immediate})
	}
	return true
}

func (c *Conn) beginRead(h *wire.Header) {
	r := c.responseTo(h)
	switch denial := c.mayRead(&r); {
	case c.IRD == 0:
		c.refuse(wire.NAKInvalidRequest, "the peer asked for a Read, though it had agreed to ask for none")
	case denial != soft.Allowed:
		c.refuse(wire.NAKRemoteAccess, "refused the peer's Read of %d bytes at %#x: key %#x %v", h.Length, h.Addr, h.Key, denial)
	case c.responses.Full(): // of repeats, perhaps. The peer will ask again, as after a loss.
	default:
		c.expected, c.messages, c.owed = c.expected.Add(r.packets), c.messages+1, 0
		r.msn = c.messages
		*c.responses.Push() = r
	}
}

// repeatRead refuses nothing, since the network may have kept a request until its key had gone.
func (c *Conn) repeatRead(h *wire.Header) {
	r := c.responseTo(h)
	r.isRepeat = true
	if r.packets > c.expected.Sub(h.PSN) || c.IRD == 0 || c.mayRead(&r) != soft.Allowed {
		return
	}
	c.queueRepeat(r)
}

// queueRepeat drops the responses that lie further on, since the peer has gone back, and will ask for them again.
func (c *Conn) queueRepeat(r response) {
	for range c.responses.Len() {
		if queued := *c.responses.Pop(); queued.first.Add(queued.packets).Sub(r.first) <= 0 {
			*c.responses.Push() = queued
		}
	}
	if !c.responses.Full() {
		*c.responses.Push() = r
	}
}

func (c *Conn) mayRead(r *response) (denial soft.Denial) {
	if r.length > 0 {
		c.qp.PD.Hold()
		defer c.qp.PD.Release()
		_, denial = c.qp.Remote(r.source, r.length, verbs.RemoteRead)
	}
	return denial
}
