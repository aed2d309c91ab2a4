package rc

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// handleResponse takes an ACK, a NAK, part of a Read's data or an atomic's word. Each acknowledges all before its PSN.
func (c *Conn) handleResponse(h *wire.Header, payload []byte, now time.Duration) {
	isData, class := h.Opcode.Kind() == wire.KindReadResponse || h.Opcode == wire.AtomicAcknowledge, h.Syndrome.Class()
	if !isData {
		countNAK(&c.counters.NAKsReceived, class)
	}
	switch {
	case h.PSN.Sub(c.unacked) < 0 && isData:
		c.counters.Duplicates++
	case h.PSN.Sub(c.unacked) < 0 || h.PSN.Sub(c.frontier) >= 0:
	case isData && (h.PSN == c.unacked || c.acknowledge(h.PSN, now)):
		c.placeResponse(h, payload, now)
	case isData:
		c.counters.OutOfSequence++
		c.noteLoss()
	case class == wire.ACK:
		if !c.acknowledge(h.PSN.Add(1), now) {
			c.noteLoss()
		}
	default:
		c.handleNAK(h, c.acknowledge(h.PSN, now), now)
	}
}

// acknowledge moves unacked on to end, and reports whether it got there. Only its data moves it past a Read.
func (c *Conn) acknowledge(end wire.PSN, now time.Duration) bool {
	defer c.qp.Retire()
	for c.unacked != end {
		t := c.transfers.At(0)
		if t.work.HasResponse() {
			return false
		}
		if c.advance(min(end.Sub(c.unacked), t.packets-c.unacked.Sub(t.first)), now) {
			t.work.Finish()
		}
	}
	return true
}

// advance passes packets of the oldest transfer, and reports whether they were its last.
func (c *Conn) advance(packets int, now time.Duration) (finished bool) {
	t := c.transfers.At(0)
	index := c.unacked.Sub(t.first)
	// After a rewind, answers to the first try may overtake next.
	flying := min(packets, c.next.Sub(c.unacked))
	c.inFlight -= CostOf(flying, c.bytesIn(t, index, flying))
	c.unacked = c.unacked.Add(packets)
	if flying < packets {
		c.next = c.unacked
	}
	c.noteProgress(packets, now)
	finished = index+packets == t.packets
	if finished {
		c.transfers.Pop()
		c.current = max(c.current-1, 0)
	}
	if c.reads.Len() > 0 && *c.reads.At(0) == c.unacked {
		c.reads.Pop()
	}
	return finished
}

// placeResponse goes by the PSN alone, because Linux may begin a repeated response with Middle.
func (c *Conn) placeResponse(h *wire.Header, payload []byte, now time.Duration) {
	t := c.transfers.At(0)
	work, index := t.work, c.unacked.Sub(t.first)
	isAtomic := h.Opcode == wire.AtomicAcknowledge
	if isAtomic {
		binary.NativeEndian.PutUint64(c.word[:], h.Operand)
		payload = c.word[:]
	}
	if !work.HasResponse() || isAtomic != provider.Op(work.Op).IsAtomic || len(payload) != c.bytesIn(t, index, 1) {
		work.Status = verbs.BadResponse
		c.fail(errno.Errorf(unix.EPROTO, "the peer answered packet %d of a %v of %d bytes with %d bytes of Read data", index, work.Op, work.Length, len(payload)))
		return
	}
	if denial := c.qp.PD.Scatter(work.Local, index*c.MTU, payload); denial != soft.Allowed {
		c.fail(work.Fail(verbs.LocalProtectionError, work.Sink.Key, denial))
	} else if c.advance(1, now) {
		c.fail(c.qp.FinishRead())
	}
}

// handleNAK is told whether all before the refused packet has completed.
func (c *Conn) handleNAK(h *wire.Header, reached bool, now time.Duration) {
	status := verbs.BadResponse
	switch h.Syndrome.Class() {
	case wire.NAKSequence:
		c.noteLoss()
		return
	case wire.NAKNotReady:
		// The peer is alive, so only the test's own timeout limits these.
		c.rewind()
		c.timeouts, c.paused, c.deadline = 0, reached, now+h.Syndrome.Pause()
		return
	case wire.NAKInvalidRequest:
		status = verbs.RemoteInvalidRequest
	case wire.NAKRemoteAccess:
		status = verbs.RemoteAccessError
	case wire.NAKRemoteOperation:
		status = verbs.RemoteOperationError
	case wire.ACK: // which is no NAK, and so as bad a response as a reserved syndrome
	}
	for i := range c.transfers.Len() {
		if t := c.transfers.At(i); h.PSN.Sub(t.first) < t.packets {
			t.work.Status = status
			c.fail(errno.Errorf(unix.EPROTO, "the peer refused the %v of %d bytes: %v (NAK %#x)", t.work.Op, t.work.Length, status, uint8(h.Syndrome)))
			return
		}
	}
}

// TakeFinalAck is Receive for what the peer's [Conn.FinalAck] gave, when it has come by another way.
func (c *Conn) TakeFinalAck(syndrome wire.Syndrome, psn wire.PSN, now time.Duration) {
	if c.err == nil {
		c.handleResponse(&wire.Header{Opcode: wire.Acknowledge, Syndrome: syndrome, PSN: psn}, nil, now)
	}
}
