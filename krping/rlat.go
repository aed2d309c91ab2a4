package krping

import (
	"time"

	"github.com/krpingd/krpingd/verbs"
)

// readOnce is an iteration of rlat: one Read.
func (e *endpoint) readOnce(n uint64) error {
	sink := e.own.local
	if e.config.validate {
		poison(sink.Bytes)
	}
	e.faults.Before(n, sink.Bytes)
	start := time.Now()
	e.queue(verbs.SendRequest{Op: verbs.OpRead, Remote: e.remote}, sink)
	err := e.post()
	if err == nil {
		err = e.awaitWork()
	}
	if err != nil {
		return e.during(n, "reading", err)
	}
	took := time.Since(start)
	e.watchdog.Disarm()

	switch {
	case !e.config.validate:
	case e.peerIsKrpingd:
		err = checkPayload(sink.Bytes, 0, n)
	default:
		err = compare(sink.Bytes, e.offered.local.Bytes, n) // the module's buffer is zeroed, as this one is
	}
	if err == nil {
		e.countRound(took)
	}
	return err
}
