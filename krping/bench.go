package krping

// What rlat, wlat and bw share:
//
//  1. The client sends an advert of a buffer that is open to Reads and Writes, and the server answers
//     with one of its own.
//  2. The timed part follows, with no Send.
//  3. The client disconnects, after its goodbye if the server is krpingd.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// A bench is the memory of a benchmark.
type bench struct {
	// offered is the peer's to use, and own is where this end's operations start or land.
	offered, own dataBuffer
	sourceKey    verbs.Key
	remote       verbs.Remote
	// streamed is how long this end's own Writes of a bw took.
	streamed time.Duration
	sampler
}

// slots is how many Writes of a validated bw have a place of their own, to be read back from. A peer
// that is not krpingd has only one.
func (e *endpoint) slots() int {
	if e.config.kind() != Bandwidth || !e.config.validate || !e.peerIsKrpingd {
		return 1
	}
	return min(max((1<<20)/e.config.size, 1), 64)
}

// openBench waits until both ends' options are known, since the sizes depend on them.
func (e *endpoint) openBench() error {
	size := e.slots() * e.config.size
	ownSize := size
	if e.config.kind() == Bandwidth && e.config.validate {
		ownSize += size
	} else if e.config.kind() == Bandwidth {
		ownSize++ // for a probe
	}
	all, err := e.alloc(size + ownSize)
	if err != nil {
		return err
	}
	const open = verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite
	e.offered = dataBuffer{local: verbs.SGE{Bytes: all[:size]}, remote: verbs.Remote{Addr: fastRegBase}, access: open}
	e.own = dataBuffer{local: verbs.SGE{Bytes: all[size:]}, access: e.info.ReadSinkAccess}
	if e.mode == DMA {
		err = e.registerTogether(all, open, &e.offered, &e.own)
	} else if err = e.registerTogether(e.own.local.Bytes, e.own.access, &e.own); err == nil {
		err = e.openOffered()
	}
	e.sourceKey = e.own.local.Key
	if err == nil && e.config.localDMAKey {
		e.sourceKey, err = e.pd.LocalDMAKey()
	}
	return err
}

func (e *endpoint) openOffered() error {
	memory := e.offered.local.Bytes
	switch e.mode {
	case FastReg:
		return e.openFastMR(len(memory))
	case Window:
		if err := e.registerTogether(memory, verbs.LocalWrite|verbs.Bindable, &e.offered); err != nil {
			return err
		}
		return e.openSlot(e.pd.CreateWindow())
	default:
		return e.registerTogether(memory, e.offered.access, &e.offered)
	}
}

// source is the memory of the Write in a slot.
func (e *endpoint) source(slot int) verbs.SGE {
	return verbs.SGE{Bytes: e.own.local.Bytes[slot*e.config.size:][:e.config.size], Key: e.sourceKey}
}

// benchmark is all that follows the connection.
func (e *endpoint) benchmark() error {
	c := &e.config
	if c.kind() == FastRegLoop && c.role == Server {
		return e.runPassive()
	} else if c.kind() == FastRegLoop {
		return e.timed(e.runFastReg)
	}
	if err := e.openBench(); err != nil {
		return fmt.Errorf("cannot register memory: %w", err)
	}
	if c.kind() == ReadLatency && c.role == Server && c.validate && e.peerIsKrpingd {
		fillPayload(e.offered.local.Bytes, 0)
	}
	if err := e.swapAdverts(); err != nil {
		return fmt.Errorf("exchanging adverts: %w", err)
	}
	switch {
	case c.kind() == WriteLatency && c.role == Server:
		return e.timed(e.echoWrites)
	case c.kind() == WriteLatency:
		return e.timed(func() error { return e.iterate(e.writeOnce) })
	case c.kind() == Bandwidth && (c.role == Client || c.duplex):
		return e.timed(e.stream)
	case c.role == Client:
		return e.timed(func() error { return e.iterate(e.readOnce) })
	}
	return e.runPassive()
}

func (e *endpoint) swapAdverts() error {
	if e.config.role == Client {
		if err := e.sendAdvert(); err != nil {
			return err
		}
	}
	e.watchdog.Arm()
	if err := e.awaitMessage(); err != nil {
		return err
	}
	peer := decodeAdvert(e.message[:])
	e.remote = peer.Remote
	if peer.length != e.config.size {
		return errno.Errorf(unix.EPROTO, "the peer's size is %d and this end's is %d: give both %s and the same size=",
			peer.length, e.config.size, e.config.kind())
	}
	if e.config.role == Client {
		return nil
	}
	if err := e.sendAdvert(); err != nil {
		return err
	}
	return e.awaitWork()
}

func (e *endpoint) sendAdvert() error {
	e.queueAdvert(e.rekey(e.offered, false))
	return e.post()
}

// timed starts the clock anew, runs the timed part, and logs its figures unless it failed.
func (e *endpoint) timed(part func() error) error {
	e.startClock()
	e.sampler = sampler{on: e.config.kind() == WriteLatency || e.config.kind() == Bandwidth}
	err := part()
	e.stopClock()
	if stopped := context.Cause(e.stop); err == nil || stopped != nil && errors.Is(err, stopped) && !errors.Is(err, errUnanswered) {
		e.report()
	}
	return err
}

// runPassive is the passive end, to which nothing is owed. Only a goodbye tells it what was done.
func (e *endpoint) runPassive() error {
	e.watchdog.Disarm()
	e.startClock()
	e.betweenPings = true
	err := e.awaitMessage()
	e.stopClock()
	switch {
	case e.gotGoodbye:
		e.update(func(s *Status) { s.Iterations, s.PayloadBytes = e.peerCount, e.peerCount*e.config.payload() })
		return cmp.Or(e.awaitClose(), e.clientLeft(e.peerCount))
	case err == nil:
		return errOutOfTurn
	case errors.Is(err, verbs.ErrPeerDisconnected) && !e.peerIsKrpingd:
		return nil
	case errors.Is(err, verbs.ErrPeerDisconnected):
		return errno.New(unix.ECONNRESET, "the client went away without finishing: see its log")
	}
	return err
}

// countRound records an iteration that took so long, or one that this end did not time.
func (e *endpoint) countRound(took time.Duration) {
	e.update(func(s *Status) {
		s.Iterations++
		s.PayloadBytes += e.config.payload()
		if took > 0 {
			e.latency.Record(took)
		}
	})
	if took > 0 && e.env.Timed != nil {
		e.env.Timed(took)
	}
}
