package rc

// An atomic operation is carried out once. Its answer is kept, for a request that comes again
// (InfiniBand Architecture, volume 1, section 9.4.5).

import (
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

func (c *Conn) performAtomic(h *wire.Header) {
	switch {
	case c.IRD == 0:
		c.refuse(wire.NAKInvalidRequest, "the peer asked for an atomic operation, though it had agreed to ask for none")
		return
	case h.Addr%provider.AtomicLen != 0:
		c.refuse(wire.NAKInvalidRequest, "refused the peer's atomic operation at %#x, which is not a multiple of %d", h.Addr, provider.AtomicLen)
		return
	case c.responses.Full(): // as for a Read
		return
	}
	original, denial := c.qp.ChangeWord(verbs.Remote{Addr: h.Addr, Key: verbs.Key(h.Key)}, func(word uint64) uint64 {
		switch {
		case h.Opcode == wire.FetchAdd:
			return word + h.Operand
		case word == h.Compare:
			return h.Operand
		}
		return word
	})
	if denial != soft.Allowed {
		c.refuse(wire.NAKRemoteAccess, "refused the peer's atomic operation at %#x: key %#x %v", h.Addr, h.Key, denial)
		return
	}
	c.expected, c.messages, c.owed = c.expected.Add(1), c.messages+1, 0
	r := response{isAtomic: true, original: original, packets: 1, first: h.PSN, msn: c.messages}
	c.atomics.Grow(c.IRD)
	if c.atomics.Full() {
		c.atomics.Pop()
	}
	*c.atomics.Push(), *c.responses.Push() = r, r
}

// repeatAtomic ignores a request that is too old for the peer still to want.
func (c *Conn) repeatAtomic(h *wire.Header) {
	for i := c.atomics.Len() - 1; i >= 0; i-- {
		if r := *c.atomics.At(i); r.first == h.PSN {
			r.isRepeat = true
			c.queueRepeat(r)
			return
		}
	}
}
