package krping

import (
	"time"

	"github.com/krpingd/krpingd/verbs"
)

// readOnce is an iteration of rlat: one Read.
func (b *benchmark) readOnce(n uint64) (time.Duration, error) {
	sink := b.own.local
	if b.config.validate {
		poison(sink.Bytes)
	}
	b.faults.Before(n, sink.Bytes)
	start := time.Now()
	b.work.queue(verbs.SendRequest{Op: verbs.OpRead, Remote: b.remote}, sink)
	if err := b.messages.postAndAwaitWork(); err != nil {
		return 0, b.during(n, "reading", err)
	}
	took := time.Since(start)
	b.work.watch.Disarm()

	switch {
	case !b.config.validate:
		return took, nil
	case b.messages.peerIsKrpingd():
		return took, checkPayload(sink.Bytes, 0, n)
	}
	return took, compare(sink.Bytes, b.offered.local.Bytes, n) // the module's buffer is zeroed, as this one is
}
