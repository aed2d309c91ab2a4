package rc

import (
	"time"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// cnpEvery is the least time between two CNPs.
const cnpEvery = 50 * time.Microsecond

// A response is the data of a Read, of which sent packets have gone, or the original word of an atomic.
type response struct {
	source                verbs.Remote
	length, packets, sent int
	first                 wire.PSN
	msn                   uint32
	isRepeat, isAtomic    bool
	original              uint64
}

func (c *Conn) responseTo(h *wire.Header) response {
	return response{
		source: verbs.Remote{Addr: h.Addr, Key: verbs.Key(h.Key)}, length: int(h.Length),
		packets: c.packetsFor(int(h.Length)), first: h.PSN, msn: c.messages,
	}
}

// HasAnswers reports whether Transmit has something to send that needs no allowance.
func (c *Conn) HasAnswers() bool {
	return c.err == nil && (c.responses.Len() > 0 || c.owed != 0 || c.owesCNP)
}

// MustAnswerBefore reports whether to call Transmit before Receive takes this packet, which
// might change the memory or the key that an earlier Read is to see.
func (c *Conn) MustAnswerBefore(h *wire.Header) bool {
	kind := h.Opcode.Kind()
	return c.responses.Len() > 0 && (kind == wire.KindSend || kind == wire.KindWrite)
}

// AskToSlowDown has a CNP sent, unless one has just gone.
func (c *Conn) AskToSlowDown(now time.Duration) {
	if now >= c.nextCNP {
		c.owesCNP, c.nextCNP = true, now+cnpEvery
	}
}

// AskToRepeat has the peer send again whatever follows the last packet that came. If the end of its burst was
// lost, no later packet would show the gap. A peer that has sent no more ignores the NAK. A gap that has had
// its NAK gets another, since the repeat may have met the same full buffer. After an RNR NAK the peer repeats anyway.
func (c *Conn) AskToRepeat() {
	if c.owed == 0 && c.refusal == nil && !c.wasNotReady {
		c.owed = wire.NAKSequence
	}
}

func (c *Conn) sendResponses(b *wire.Batch) {
	for c.responses.Len() > 0 && b.HasRoom(1) {
		r := c.responses.At(0)
		denial := c.sendResponse(b, r)
		if denial != soft.Allowed && !r.isRepeat {
			c.refuse(wire.NAKRemoteAccess, "a key was invalidated while the peer was reading through it")
			c.refusal.psn = r.first.Add(r.sent)
			for c.responses.Len() > 1 {
				c.responses.Pop()
			}
		}
		if denial != soft.Allowed || r.sent == r.packets {
			c.responses.Pop()
		}
	}
}

func (c *Conn) sendResponse(b *wire.Batch, r *response) (denial soft.Denial) {
	var memory []byte
	c.qp.PD.Hold()
	defer c.qp.PD.Release()
	if offset := r.sent * c.MTU; r.length > 0 {
		memory, denial = c.qp.Remote(r.source.Add(offset), min(c.MTU, r.length-offset), verbs.RemoteRead)
		if denial != soft.Allowed {
			return denial
		}
	}
	series := wire.Series{First: wire.ReadResponseFirst, Middle: wire.ReadResponseMiddle, Last: wire.ReadResponseLast, Only: wire.ReadResponseOnly}
	if r.isAtomic {
		series.Only = wire.AtomicAcknowledge
	}
	b.Add(&wire.Header{Opcode: series.At(r.sent, r.packets), QPN: c.PeerQPN, PSN: r.first.Add(r.sent), Syndrome: wire.ACK, MSN: r.msn, Operand: r.original}, memory)
	r.sent++
	c.counters.Sent++
	if r.isRepeat {
		c.counters.Retransmitted++
	}
	return soft.Allowed
}

// sendAcknowledgement waits for the responses, which it must not overtake.
func (c *Conn) sendAcknowledgement(b *wire.Batch) {
	if c.owesCNP && b.HasRoom(1) {
		b.Add(&wire.Header{Opcode: wire.CNP, QPN: c.PeerQPN}, nil)
		c.owesCNP = false
		c.counters.Sent++
		c.counters.CNPsSent++
	}
	if c.owed == 0 || c.responses.Len() > 0 || !b.HasRoom(1) {
		return
	}
	h := c.FinalAck()
	if c.refusal != nil {
		c.fail(c.refusal.err)
	} else if c.owed != wire.ACK {
		h.Syndrome, h.PSN = c.owed, c.expected
	}
	b.Add(&h, nil)
	c.owed = 0
	c.counters.Sent++
	countNAK(&c.counters.NAKsSent, h.Syndrome)
}

// FinalAck returns the acknowledgement that tells the peer how far it has come, or what was refused.
func (c *Conn) FinalAck() wire.Header {
	h := wire.Header{Opcode: wire.Acknowledge, QPN: c.PeerQPN, PSN: c.expected.Add(-1), Syndrome: wire.ACK, MSN: c.messages}
	if c.refusal != nil {
		h.Syndrome, h.PSN = c.refusal.syndrome, c.refusal.psn
	}
	return h
}
