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
	"github.com/krpingd/krpingd/verbs/internal/common"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const (
	// minInFlight and maxInFlight bound the congestion window, in packets.
	minInFlight, maxInFlight = 2, 1024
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
}

type requester struct {
	transfers common.Ring[transfer]
	// In order: the oldest PSN with no answer, the one to send next, the first that has never been
	// sent, and the first that no transfer has. current is the transfer that next is in.
	unacked, next, frontier, assigned wire.PSN
	current                           int
	// inFlight is the cost, and reads the Read Requests, from unacked to next.
	inFlight, reads int
	readPackets     int

	recovery
}

// InFlight is the [Cost] of the requests that have no answer yet.
func (c *Conn) InFlight() int { return c.inFlight }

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
	}
	return !c.paused && c.next.Sub(c.unacked) < c.congestionWindow && (c.reads < c.ORD || !c.transfers.At(c.current).work.IsRead())
}

func (c *Conn) assign(work *soft.Work) {
	t := c.transfers.Push()
	*t = transfer{work: work, first: c.assigned, packets: c.packetsFor(work.Length)}
	c.assigned = c.assigned.Add(t.packets)
}

// bytesIn is the payload of some packets of a transfer.
func (c *Conn) bytesIn(t *transfer, from, packets int) int {
	return min(packets*c.MTU, t.work.Length-from*c.MTU)
}

func (c *Conn) sendRequests(b *wire.Batch, allowance int, now time.Duration) {
	for allowance > 0 && b.HasRoom(1) && c.HasRequests() {
		t := c.transfers.At(c.current)
		index, packets := c.next.Sub(t.first), 1
		if t.work.IsRead() {
			// Linux serves a repeat only within the range of a request that it has had.
			packets = min(c.readPackets-index%c.readPackets, t.packets-index)
			c.reads++
		}
		length := c.bytesIn(t, index, packets)
		cost := Cost(packets, length)
		allowance -= cost
		// Whatever is last to go for now must draw an answer.
		mayStop := allowance <= 0 || !b.HasRoom(2) || c.next.Sub(c.unacked)+1 >= c.congestionWindow
		c.sendRequest(b, t, index, length, mayStop)

		if c.next == c.unacked {
			c.deadline = now + c.timeout()
		}
		if c.counters.Sent++; c.next != c.frontier {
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
}

func (c *Conn) sendRequest(b *wire.Batch, t *transfer, index, length int, wantAck bool) {
	work, offset := t.work, index*c.MTU
	h := wire.Header{
		QPN: c.PeerQPN, PSN: c.next, AckRequest: wantAck || index == t.packets-1 || index%ackEvery == ackEvery-1,
		Addr: work.Remote.Addr, Key: uint32(work.Remote.Key), Length: uint32(work.Length), Immediate: work.Immediate,
	}
	if work.IsRead() {
		h.Opcode, h.AckRequest, h.Addr, h.Length = wire.ReadRequest, true, work.Remote.Add(offset).Addr, uint32(length)
		b.Add(&h, nil)
		return
	}
	h.Opcode = seriesOf(work.Op).At(index, t.packets)
	soft.Gather(b.Begin(&h, length), work.Local, offset)
	b.Finish()
}

func seriesOf(op verbs.Opcode) wire.Series {
	switch op {
	case verbs.OpWrite:
		return wire.Series{First: wire.WriteFirst, Middle: wire.WriteMiddle, Last: wire.WriteLast, Only: wire.WriteOnly}
	case verbs.OpWriteImmediate:
		return wire.Series{First: wire.WriteFirst, Middle: wire.WriteMiddle, Last: wire.WriteLastImmediate, Only: wire.WriteOnlyImmediate}
	case verbs.OpSendInvalidate:
		return wire.Series{First: wire.SendFirst, Middle: wire.SendMiddle, Last: wire.SendLastInvalidate, Only: wire.SendOnlyInvalidate}
	default:
		return wire.Series{First: wire.SendFirst, Middle: wire.SendMiddle, Last: wire.SendLast, Only: wire.SendOnly}
	}
}
