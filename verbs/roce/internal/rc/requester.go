package rc

// The life of a request:
//
//  1. HasRequests starts the next work, and gives it a PSN for each of its packets.
//  2. sendRequests sends them, as far as the windows allow. A long Read goes as several requests.
//  3. completer.go moves unacked on, and completes the work that it passes.
//  4. After a loss, rewind moves next back to unacked, and step 2 sends it all again.

import (
	"time"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const (
	// minInFlight and maxInFlight bound the congestion window, in packets.
	minInFlight, maxInFlight = 2, 8192
	// maxReadPackets bounds what one lost response makes the peer send again.
	maxReadPackets = 64
	// ackEvery keeps the window moving in a long message.
	ackEvery = 16
)

// A transfer is work that has PSNs.
type transfer struct {
	work    *soft.Work
	first   wire.PSN
	packets int
	series  wire.Series
}

type requester struct {
	transfers provider.Ring[transfer]
	// In order: the oldest PSN with no answer, the one to send next, the first that has never been
	// sent, and the first that no transfer has. current is the transfer that next is in.
	unacked, next, frontier, assigned wire.PSN
	current                           int
	// inFlight is the cost from unacked to next.
	inFlight int
	// reads has the end of each Read Request from unacked to frontier.
	reads provider.Ring[wire.PSN]
	// word is the answer to an atomic, on its way to memory.
	word [provider.AtomicLen]byte

	recovery
}

// InFlight is the cost of the requests that have no answer yet.
func (c *Conn) InFlight() int {
	if c.IsProbing() {
		return 0
	}
	return c.inFlight
}

// IsProbing reports whether a timeout has left one packet at a time to find out if the peer is there.
// That needs no allowance and counts for nothing, so a dead connection holds up no other.
func (c *Conn) IsProbing() bool { return c.timeouts > 0 }

// room is how many more packets the congestion window has room for.
func (c *Conn) room() int {
	if c.IsProbing() {
		return 1 - c.next.Sub(c.unacked)
	}
	return c.congestionWindow - c.next.Sub(c.unacked)
}

// MayHaveRequests is a quick check, which is true whenever HasRequests would be.
func (c *Conn) MayHaveRequests() bool { return c.next != c.assigned || c.qp.HasUnstarted() }

// HasRequests reports whether Transmit would send a request, given an allowance.
func (c *Conn) HasRequests() bool {
	if c.err != nil || c.refusal != nil {
		return false
	}
	if c.next == c.assigned {
		work, err := c.qp.StartNext()
		if work == nil {
			c.fail(err)
			return false
		}
		c.assign(work)
		if c.err != nil {
			return false
		}
	}
	return !c.paused && c.room() > 0 && (!c.reads.Full() || c.next != c.frontier || !c.transfers.At(c.current).work.HasResponse())
}

// assign gives work its PSNs, or fails the connection if the wire has no opcodes for it.
func (c *Conn) assign(work *soft.Work) {
	series, found := seriesOf(work.Op)
	if !found {
		work.Status = verbs.LocalOperationError
		c.fail(provider.ErrUnimplemented(work.Op))
		return
	}
	t := c.transfers.Push()
	*t = transfer{work: work, first: c.assigned, packets: c.packetsFor(work.Length), series: series}
	c.assigned = c.assigned.Add(t.packets)
}

// bytesIn is the payload of some packets of a transfer.
func (c *Conn) bytesIn(t *transfer, from, packets int) int {
	return min(packets*c.MTU, t.work.Length-from*c.MTU)
}

func (c *Conn) sendRequests(b *wire.Batch, allowance int, now time.Duration) {
	frontier := c.frontier
	for (allowance > 0 || c.IsProbing()) && c.MayHaveRequests() && b.HasRoom(1) && c.HasRequests() {
		t := c.transfers.At(c.current)
		index, packets := c.next.Sub(t.first), 1
		if t.work.HasResponse() {
			packets = c.sizeRead(min(t.packets-index, allowance/CostOf(1, c.MTU)))
		}
		length := c.bytesIn(t, index, packets)
		cost := CostOf(packets, length)
		allowance -= cost
		// Whatever is last to go for now must draw an answer.
		mayStop := allowance <= 0 || !b.HasRoom(2) || c.room() == 1
		c.sendRequest(b, t, index, length, mayStop)

		if c.next == c.unacked {
			c.startWait(now)
		}
		c.counters.Sent++
		if c.next != c.frontier {
			c.counters.Retransmitted++
		}
		c.next, c.inFlight = c.next.Add(packets), c.inFlight+cost
		if c.next.Sub(c.frontier) > 0 {
			c.frontier = c.next
		}
		if index+packets == t.packets {
			c.current++
		}
	}
	if !c.isTiming && c.frontier != frontier {
		c.isTiming, c.timedEnd, c.timedAt = true, c.frontier, now
	}
}

// sizeRead returns how many packets the Read Request at next asks for.
func (c *Conn) sizeRead(wanted int) int {
	if c.IsProbing() {
		return 1
	}
	// Linux serves a repeat only within the range of a request that it has had.
	for i := range c.reads.Len() {
		if left := c.reads.At(i).Sub(c.next); left > 0 {
			return left
		}
	}
	packets := max(min(wanted, c.room(), maxReadPackets), 1)
	*c.reads.Push() = c.next.Add(packets)
	return packets
}

func (c *Conn) sendRequest(b *wire.Batch, t *transfer, index, length int, wantAck bool) {
	work, offset := t.work, index*c.MTU
	h := wire.Header{
		QPN: c.PeerQPN, PSN: c.next, AckRequest: wantAck || index == t.packets-1 || index%ackEvery == ackEvery-1,
		Addr: work.Remote.Addr, Key: uint32(work.Remote.Key), Length: uint32(work.Length), Immediate: work.Immediate,
	}
	if work.HasResponse() {
		h.Opcode, h.AckRequest, h.Addr, h.Length = t.series.Only, true, work.Remote.Add(offset).Addr, uint32(length)
		h.Operand, h.Compare = work.Swap, work.CompareAdd
		if h.Opcode == wire.FetchAdd {
			h.Operand, h.Compare = work.CompareAdd, 0
		}
		b.Add(&h, nil)
		return
	}
	h.Opcode = t.series.At(index, t.packets)
	soft.Gather(b.Begin(&h, length), work.Local, offset)
	b.Finish()
}

func seriesOf(op verbs.Opcode) (series wire.Series, found bool) {
	switch op {
	case verbs.OpSend:
		return wire.Series{First: wire.SendFirst, Middle: wire.SendMiddle, Last: wire.SendLast, Only: wire.SendOnly}, true
	case verbs.OpSendInvalidate:
		return wire.Series{First: wire.SendFirst, Middle: wire.SendMiddle, Last: wire.SendLastInvalidate, Only: wire.SendOnlyInvalidate}, true
	case verbs.OpSendImmediate:
		return wire.Series{First: wire.SendFirst, Middle: wire.SendMiddle, Last: wire.SendLastImmediate, Only: wire.SendOnlyImmediate}, true
	case verbs.OpCompareSwap:
		return wire.Series{Only: wire.CompareSwap}, true
	case verbs.OpFetchAdd:
		return wire.Series{Only: wire.FetchAdd}, true
	case verbs.OpWrite:
		return wire.Series{First: wire.WriteFirst, Middle: wire.WriteMiddle, Last: wire.WriteLast, Only: wire.WriteOnly}, true
	case verbs.OpWriteImmediate:
		return wire.Series{First: wire.WriteFirst, Middle: wire.WriteMiddle, Last: wire.WriteLastImmediate, Only: wire.WriteOnlyImmediate}, true
	case verbs.OpRead, verbs.OpReadInvalidate:
		return wire.Series{Only: wire.ReadRequest}, true
	case verbs.OpFastRegister, verbs.OpBind, verbs.OpInvalidate, verbs.OpRecv:
	}
	return wire.Series{}, false
}
