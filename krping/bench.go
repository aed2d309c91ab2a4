package krping

// What rlat, wlat and bw share:
//
//  1. The client sends an advert of a buffer that is open to Reads and Writes, and the server answers
//     with one of its own.
//  2. The timed part follows, with no Send.
//  3. The test ends as ending.go says.

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// A benchmark is one end of any test but the ping.
type benchmark struct {
	*endpoint
	// offered is the peer's to use, and own is where this end's operations start or land.
	offered, own dataBuffer
	sourceKey    verbs.Key
	// remote is the peer's offered buffer.
	remote verbs.Remote
	// streamed is how long this end's own Writes of a bw took.
	streamed time.Duration
}

func (b *benchmark) run() error {
	c := b.config
	switch kind := c.kind(); {
	case kind == FastRegLoop && c.role == Server:
		return b.runPassive()
	case kind == FastRegLoop:
		return b.timed(b.runFastReg)
	}
	if err := b.swapAdverts(); err != nil {
		return err
	}
	switch {
	case c.kind() == WriteLatency && c.role == Server:
		return b.timed(writeLatency{b}.runServer)
	case c.kind() == WriteLatency:
		return b.timed(writeLatency{b}.runClient)
	case c.kind() == Bandwidth && (c.role == Client || c.duplex):
		return b.timed(newStream(b).run)
	case c.role == Client:
		return b.timed(func() error { return b.iterate(b.readOnce) })
	}
	return b.runPassive()
}

// slots is how many Writes of a validated bw have a place of their own, to be read back from. A peer
// that is not krpingd has only one.
func (b *benchmark) slots() int {
	if b.config.kind() != Bandwidth || !b.config.validate || !b.messages.peerIsKrpingd() {
		return 1
	}
	return min(max((1<<20)/b.config.size, 1), 64)
}

// openBuffers waits until both ends' options are known, since the sizes depend on them.
func (b *benchmark) openBuffers() error {
	c, m := b.config, b.memory
	size := b.slots() * c.size
	ownSize := size
	if c.kind() == Bandwidth && c.validate {
		ownSize += size
	} else if c.kind() == Bandwidth {
		ownSize++ // for a probe
	}
	all, err := m.alloc(size + ownSize)
	if err != nil {
		return err
	}
	const open = verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite
	b.offered = dataBuffer{local: verbs.SGE{Bytes: all[:size]}, access: open}
	b.own = dataBuffer{local: verbs.SGE{Bytes: all[size:]}, access: m.info.ReadSinkAccess}
	if m.mode == DMA {
		err = m.registerTogether(all, open, &b.offered, &b.own)
	} else if err = m.registerTogether(b.own.local.Bytes, b.own.access, &b.own); err == nil {
		err = m.register(b.offered.local.Bytes, m.mode, &b.offered)
	}
	b.sourceKey = b.own.local.Key
	if err == nil && c.localDMAKey {
		b.sourceKey, err = m.pd.LocalDMAKey()
	}
	return err
}

// source is the memory of the Write in a slot.
func (b *benchmark) source(slot int) verbs.SGE {
	return verbs.SGE{Bytes: b.own.local.Bytes[slot*b.config.size:][:b.config.size], Key: b.sourceKey}
}

// swapAdverts opens the buffers too, which a server may be able to do only when it has its client's advert.
func (b *benchmark) swapAdverts() error {
	const swapping = "exchanging adverts"
	if b.config.role == Server {
		if err := b.awaitAdvert(); err != nil {
			return harness.During(swapping, err)
		}
	}
	if err := b.openBuffers(); err != nil {
		return fmt.Errorf("cannot register memory: %w", err)
	}
	if c := b.config; c.kind() == ReadLatency && c.role == Server && c.validate && b.messages.peerIsKrpingd() {
		fillPayload(b.offered.local.Bytes, 0)
	}
	b.queueAdvert()
	if b.config.role == Server {
		return harness.During(swapping, b.messages.postAndAwaitWork())
	}
	if err := b.messages.post(); err != nil {
		return harness.During(swapping, err)
	}
	return harness.During(swapping, b.awaitAdvert())
}

func (b *benchmark) awaitAdvert() error {
	c := b.config
	b.work.watch.Arm()
	if err := b.messages.awaitMessage(); err != nil {
		return err
	}
	peer := decodeAdvert(b.messages.message[:])
	b.remote = peer.Remote
	if err := peer.check(); err != nil {
		return err
	}
	if b.takesSizeFromAdvert() {
		b.setSize(peer.length)
	}
	if peer.length != c.size {
		return errno.Errorf(unix.EPROTO, "the peer's size is %d and this end's is %d: give both %s and the same size=", peer.length, c.size, c.kind())
	}
	return nil
}

func (b *benchmark) queueAdvert() {
	b.messages.queueAdvert(b.memory.rekey(b.offered, false), b.config.size)
}

// timed runs the timed part, and logs its figures unless it failed.
func (b *benchmark) timed(part func() error) error {
	b.work.sampler = sampler{on: b.config.kind() == WriteLatency || b.config.kind() == Bandwidth}
	b.meter.StartClock()
	err := part()
	b.meter.StopClock()
	if err == nil || errors.Is(err, harness.ErrAnswered) {
		b.report()
	}
	return err
}

// runPassive is the end that only lends its memory, and waits with no timeout. Only a goodbye tells it
// what was done.
func (b *benchmark) runPassive() error {
	b.work.watch.Disarm()
	b.meter.StartClock()
	if err := b.messages.awaitGoodbye(); err != nil {
		return b.ending.leftUnseen(err)
	}
	iterations := b.messages.peerGoodbye.iterations
	b.meter.Add(stats.Work{Iterations: iterations, Payload: iterations * b.config.payload()})
	return b.ending.afterGoodbye(iterations, 0)
}
