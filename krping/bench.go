package krping

// What rlat, wlat and bw share:
//
//  1. The client sends an advert of a buffer that is open to Reads and Writes, and the server answers
//     with one of its own.
//  2. The timed part follows, with no Send but those of op=send.
//  3. The test ends as ending.go says.

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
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
	// start is that of all the test's connections.
	start time.Time
	// streamed is how long this end's own stream of a bw took.
	streamed time.Duration
	profile  loop.Profile

	// These outlast a warm-up: wlat's number, and the Sends of op=send with the credits that they have earned.
	lastRound       byte
	sends, credited uint64
	sawDisorder     bool
}

func (b *benchmark) run() error {
	if c := b.config; c.kind() != FastRegLoop {
		if err := b.swapAdverts(); err != nil {
			return err
		}
	} else if c.role == Client {
		b.offered.access = verbs.LocalWrite | verbs.RemoteWrite
		if err := b.memory.openBuffers(c.size, b.memory.mode, &b.offered); err != nil {
			return fmt.Errorf("cannot register memory: %w", err)
		}
	}
	return b.afterWarmup(b.measure)
}

func (b *benchmark) measure() error {
	c := b.config
	var share *loop.Share
	if c.kind() == Bandwidth && (c.role == Client || c.duplex) {
		share = b.group.window.Join(c.size) // This comes before the start, so that the first stream does not take the whole window.
		defer share.Leave()
	}
	b.work.watch.Disarm()
	b.start = b.group.start.await()
	b.work.watch.Arm()
	switch {
	case c.kind() == WriteLatency:
		return b.runWriteLatency()
	case share != nil:
		return b.runStream(share)
	case c.op == verbs.OpSend:
		return b.runSink()
	case c.role == Server:
		return b.runPassive()
	case c.kind() == FastRegLoop:
		return b.timed(b.runFastReg)
	}
	return b.runReadLatency()
}

// slots returns how many places the operations take in turn, and the distance between those. A validated bw
// reads its slots back. Otherwise small messages step through a page, since a NIC waits for one cache line
// at a time. A peer that is not krpingd has only one.
func (b *benchmark) slots() (count, stride int) {
	const page = 4096
	switch c := b.config; {
	case c.kind() != Bandwidth || !b.messages.peerIsKrpingd():
	case c.validate:
		return min(max((1<<20)/c.size, 1), 64), c.size
	default:
		return max(page/roundUp(c.size, cacheLine), 1), roundUp(c.size, cacheLine)
	}
	return 1, b.config.size
}

// openBuffers waits until both ends' options are known, since the sizes depend on them.
func (b *benchmark) openBuffers() error {
	c, m := b.config, b.memory
	parts := b.layout()
	all, err := m.alloc(parts.total)
	if err != nil {
		return err
	}
	open := verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite
	if m.mode == MR || m.mode == DMA {
		open |= c.ordering()
	}
	b.offered = dataBuffer{local: verbs.SGE{Bytes: all[:parts.offered]}, access: open}
	b.own = dataBuffer{local: verbs.SGE{Bytes: all[parts.ownAt:]}, access: m.info.ReadSinkAccess | c.ordering()}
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

// ordering lets PCIe reorder the data of a benchmark that does not look at it.
func (c *config) ordering() verbs.Access {
	if c.kind() == WriteLatency || c.validate {
		return 0
	}
	return verbs.RelaxedOrdering
}

// source is the memory of the Write or Send in a slot.
func (b *benchmark) source(slot int) verbs.SGE {
	_, stride := b.slots()
	return verbs.SGE{Bytes: b.own.local.Bytes[slot*stride:][:b.config.size], Key: b.sourceKey}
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
		if room := b.group.registered.Load(); room > 0 {
			return fmt.Errorf("cannot do qps=%d: there is room to register the memory of %d: %w", b.config.qps, room, err)
		}
		return fmt.Errorf("cannot register memory: %w", err)
	}
	b.group.registered.Add(1)
	if c := b.config; (c.kind() == ReadLatency || c.op == verbs.OpRead) && c.validate && b.messages.peerIsKrpingd() {
		for slot := range len(b.offered.local.Bytes) / c.size {
			fillPayload(b.offered.local.Bytes[slot*c.size:][:c.size], uint64(slot))
		}
		if err := b.memory.gpu.CopyIn(b.offered.local.Bytes); err != nil {
			return err
		}
	}
	b.queueAdvert()
	if b.config.role == Server && b.config.op == verbs.OpSend { // whose data may come in ahead of the completion
		return harness.During(swapping, b.messages.post())
	} else if b.config.role == Server {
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
