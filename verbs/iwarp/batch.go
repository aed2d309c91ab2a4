package iwarp

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

const (
	// copyLimit is the longest payload that is cheaper to copy than to give its own iovec.
	copyLimit = 2048
	// worthFilling is the least room in a TCP segment for which a message is cut.
	worthFilling = 268

	stagingSize   = 128 << 10
	maxBatchBytes = 512 << 10
	maxFrames     = 1024
	maxIovecs     = 512
	// iovecsPerFrame is enough for a payload with a piece from every SGE.
	iovecsPerFrame = 2*soft.MaxSGEs + 2
)

// A batch is FPDUs on their way to one system call. Headers, trailers and small payloads are in
// staging, and large payloads stay where they are.
type batch struct {
	crc     bool
	staging []byte
	iovecs  []unix.Iovec
	marks   []mark
	refs    []regionRef
	batchCounts
}

// batchCounts is zero in an empty batch.
type batchCounts struct {
	// urgent says that some message lacks the More flag.
	urgent bool
	listed int // bytes of staging that iovecs cover

	sum         uint32 // of the FPDU so far
	segmentRoom int    // left in the TCP segment that is being filled

	length, written     int
	nextIovec, nextMark int
}

// A mark is work that is finished once the first end bytes are written.
type mark struct {
	work *soft.Work
	end  int
}

// A regionRef is memory that a Read Response refers to, up to byte end of the batch. Its owner may
// revoke it at any time.
type regionRef struct {
	at     verbs.Remote
	memory []byte
	end    int
}

// Connections share batches, so that an idle connection holds none. The [soft.MostKeepers] are the exception.
// A batch starts empty and keeps the capacity that it has
// needed. A full-sized batch takes 180 KiB, and the garbage collector makes a goroutine wait for so large an allocation.
// Meanwhile the next connection would find the pool empty too, and hundreds would allocate at once.
var batches = sync.Pool{New: func() any { return new(batch) }}

func newBatch(crc bool) *batch {
	b, _ := batches.Get().(*batch)
	b.crc = crc
	return b
}

// reset empties the batch for the same connection.
func (b *batch) reset() {
	b.staging, b.iovecs, b.marks, b.refs = b.staging[:0], b.iovecs[:0], b.marks[:0], b.refs[:0]
	b.batchCounts = batchCounts{}
}

// release also drops the pointers to the connection's memory, which would keep that memory from being freed.
func (b *batch) release() {
	clear(b.iovecs)
	clear(b.marks)
	clear(b.refs)
	b.reset()
	batches.Put(b)
}

// roomFor returns the most that the next FPDU should take. With CRCs on that is the rest of the TCP
// segment, if that is worth filling, since a segment that stays short ends the batch.
func (b *batch) roomFor(mss int) int {
	if b.crc && b.segmentRoom >= worthFilling {
		return b.segmentRoom
	}
	return mss
}

// admit reports whether an FPDU may join the batch. The first always may.
//
// With CRCs on, siw sees a false error if TCP cuts a trailer in two. So then a batch is one TCP
// record, in which every segment starts with an FPDU.
func (b *batch) admit(h *wire.Header, mss int) bool {
	frameLen := h.Opcode.HeaderLen() + h.PayloadLen + wire.TrailerLen(h.PayloadLen)
	if b.segmentRoom == 0 {
		b.segmentRoom = mss
	}
	if b.crc && frameLen > b.segmentRoom || !b.hasRoom(frameLen) {
		return false
	}
	b.segmentRoom -= frameLen
	return true
}

func (b *batch) hasRoom(frameLen int) bool {
	return b.length < maxBatchBytes && len(b.marks) < maxFrames &&
		len(b.staging)+frameLen <= stagingSize && len(b.iovecs)+iovecsPerFrame <= maxIovecs
}

// flags keeps TCP from joining a record to the next, or else lets it wait for more.
func (b *batch) flags() uintptr {
	if b.crc {
		return unix.MSG_EOR
	}
	if !b.urgent {
		return unix.MSG_MORE
	}
	return 0
}

func (b *batch) beginFrame(h *wire.Header) {
	b.sum = 0
	b.stage(h.Append(b.staging))
}

func (b *batch) endFrame(payloadLen int) {
	b.stage(wire.AppendTrailer(b.staging, payloadLen, b.crc, b.sum))
}

// stage takes a longer staging, and accounts for what was appended.
func (b *batch) stage(staging []byte) {
	b.count(staging[len(b.staging):])
	b.staging = staging
}

// stageWithoutCRC is a quicker stage.
func (b *batch) stageWithoutCRC(staging []byte) {
	b.length += len(staging) - len(b.staging)
	b.staging = staging
}

func (b *batch) count(added []byte) {
	b.length += len(added)
	if b.crc {
		b.sum = wire.Checksum(b.sum, added)
	}
}

func (b *batch) copy(payload []byte) { b.stage(append(b.staging, payload...)) }

// add adds payload that stays as it is until it is written.
func (b *batch) add(payload []byte) {
	if len(payload) <= copyLimit {
		b.copy(payload)
		return
	}
	b.listStaging()
	b.iovecs = append(b.iovecs, iovecOf(payload))
	b.count(payload)
}

// addRef adds payload that its owner may change at any time, which would make a CRC wrong.
func (b *batch) addRef(ref regionRef) {
	if b.crc || len(ref.memory) <= copyLimit {
		b.copy(ref.memory)
		return
	}
	b.add(ref.memory)
	ref.end = b.length
	b.refs = append(b.refs, ref)
}

func (b *batch) listStaging() {
	if b.listed < len(b.staging) {
		b.iovecs = append(b.iovecs, iovecOf(b.staging[b.listed:]))
		b.listed = len(b.staging)
	}
}

// finishes notes that the FPDU just added is the last of work.
func (b *batch) finishes(work *soft.Work) { b.marks = append(b.marks, mark{work: work, end: b.length}) }

func (b *batch) empty() bool { return b.written == b.length }

func (b *batch) unwritten() []unix.Iovec {
	b.listStaging()
	return b.iovecs[b.nextIovec:]
}

// advance records that n more bytes are written, and returns the marks that they passed.
func (b *batch) advance(n int) []mark {
	b.written += n
	for n > 0 && !b.empty() {
		rest := bytesOf(b.iovecs[b.nextIovec])
		if n < len(rest) {
			b.iovecs[b.nextIovec] = iovecOf(rest[n:])
			break
		}
		n -= len(rest)
		b.nextIovec++
	}
	first := b.nextMark
	for b.nextMark < len(b.marks) && b.marks[b.nextMark].end <= b.written {
		b.nextMark++
	}
	return b.marks[first:b.nextMark]
}
