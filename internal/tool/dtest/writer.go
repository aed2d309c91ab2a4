package dtest

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs/fault"
)

// lastWrite is 0x7777 as a little-endian machine has it.
var lastWrite = [4]byte{0x77, 0x77}

// endsWithImmediate reports whether each end's last Write carries lastWrite, as a real peer's does
// under -w on InfiniBand and RoCE. That peer also changes its data from one Write to the next.
func (t *test) endsWithImmediate() bool {
	return t.writeOnly && !t.pingPong && !t.peerIsKrpingd && t.info.Transport != "iWARP"
}

func (t *test) awaitLastWrite() error {
	event, err := t.watch.Next(t.link.Receives)
	err = cmp.Or(err, dapl.MessageError(event, t.size))
	if err == nil && (!event.HasImmediate || event.Immediate != lastWrite) {
		err = errno.Errorf(unix.EPROTO, "the peer's last Write lacks the immediate data % x", lastWrite)
	}
	t.received++ // it has used up a receive
	return err
}

// A writer posts one burst of Writes, and asks for a completion on every -S of them and on the last.
type writer struct {
	*test
	local                       []kdapl.Segment
	posted, signaled, completed int
}

func (t *test) newWriter(length int) *writer {
	return &writer{test: t, local: t.source.Segments(0, length, 1)}
}

func (w *writer) post() error {
	if w.posted-w.completed == w.depth {
		if err := w.reap(); err != nil {
			return err
		}
	}
	// Pings use no key, so a bad one always comes in a Write.
	if w.writeOnly && !w.pingPong || w.Fault.Kind == fault.BadRKey {
		w.Before(w.posted)
	}
	flags := kdapl.Suppress
	w.posted++
	if w.posted%w.signalEvery == 0 || w.posted == w.burst {
		flags, w.signaled = 0, w.posted
	}
	if w.posted == w.burst && w.endsWithImmediate() {
		return w.link.EP.PostWriteImmediate(w.local, w.remote, lastWrite, uint64(w.posted), flags)
	}
	return w.link.EP.PostWrite(w.local, w.remote, uint64(w.posted), flags)
}

// reap waits for one completion, which stands for the Writes before it too.
func (w *writer) reap() error {
	event, err := w.watch.Next(w.link.Requests)
	if err = cmp.Or(err, dapl.DTOError(event)); err != nil {
		return err
	}
	count := event.Cookie - uint64(w.completed)
	w.Meter.Add(stats.Work{Counters: stats.Counters{WriteBytes: count * uint64(w.local[0].Length), WriteMsgs: count}})
	for n := w.completed + 1; w.verbose && n <= int(event.Cookie); n++ {
		w.trace("rdma_write # %d completed", n)
	}
	w.completed = int(event.Cookie)
	return nil
}

// drain waits for the completions that were asked for.
func (w *writer) drain() (err error) {
	for err == nil && w.completed < w.signaled {
		err = w.reap()
	}
	return err
}
