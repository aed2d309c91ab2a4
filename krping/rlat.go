package krping

import (
	"cmp"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

// runReadLatency is the client of rlat, whose iteration is one Read.
func (b *benchmark) runReadLatency() error {
	sink := b.own.local
	sink.Bytes = sink.Bytes[:b.config.size]
	r, err := b.newRepeater(verbs.OpRead, sink, loop.Config{})
	if err != nil {
		return err
	}
	defer r.loop.Close()
	var unprepared error
	prepare := func(n uint64) {
		unprepared = b.memory.poison(sink.Bytes)
		b.faults.Before(n, sink.Bytes)
	}
	check := func(n uint64) error {
		if err := cmp.Or(unprepared, b.memory.gpu.CopyOut(sink.Bytes)); err != nil {
			return err
		}
		return b.checkRead(sink.Bytes, 0, n)
	}
	return b.timed(func() error { return b.iterate(r.clientStep("reading", prepare, check)) })
}

// checkRead checks what iteration n has read from a slot of the peer's.
func (b *benchmark) checkRead(data []byte, slot int, n uint64) error {
	if b.messages.peerIsKrpingd() {
		return checkPayload(data, uint64(slot), n)
	}
	return compare(data, b.offered.local.Bytes[:len(data)], n) // the module's buffer is zeroed, as this one is
}
