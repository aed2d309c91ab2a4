package iwarp

import (
	"sync"

	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// A connection reads into small buffers until it first fills one, and into large buffers from then on. So a crowd of
// small tests never needs a crowd of large buffers.
const smallBufferSize, largeBufferSize = 4 << 10, 256 << 10

// Connections share buffers, so that an idle connection holds none. The [soft.MostKeepers] are the exception.
var (
	smallBuffers = sync.Pool{New: func() any { return new([smallBufferSize]byte) }}
	largeBuffers = sync.Pool{New: func() any { return new([largeBufferSize]byte) }}
)

// An inbound holds the bytes that have been read from a socket and are not yet parsed.
type inbound struct {
	// buffer is nil between reads, unless the QP keeps its buffers or the bytes do not fit in stub.
	buffer     []byte
	start, end int
	// stub has room for any header that TCP has cut in two.
	stub       [64]byte
	needsLarge bool
}

// takeBuffer comes before a turn of reads.
func (in *inbound) takeBuffer() {
	if in.buffer == nil {
		in.moveToNewBuffer(in.stub[:in.end])
	}
}

func (in *inbound) moveToNewBuffer(unparsed []byte) {
	if in.needsLarge {
		large, _ := largeBuffers.Get().(*[largeBufferSize]byte)
		in.buffer = large[:]
	} else {
		small, _ := smallBuffers.Get().(*[smallBufferSize]byte)
		in.buffer = small[:]
	}
	in.start, in.end = 0, copy(in.buffer, unparsed)
}

// makeRoom comes before each read.
func (in *inbound) makeRoom() {
	switch old := in.buffer; {
	case in.end == smallBufferSize && !in.needsLarge:
		in.needsLarge = true
		in.moveToNewBuffer(old[in.start:in.end])
		release(old)
	case in.start == in.end:
		in.start, in.end = 0, 0
	case len(old)-in.start < wire.MaxFrameLen:
		in.start, in.end = 0, copy(old, old[in.start:in.end])
	}
}

// returnBuffer follows a turn of reads. The buffer stays if the connection goes on and stub is too small for the bytes.
func (in *inbound) returnBuffer(hasEnded bool) {
	if hasEnded || in.end-in.start <= len(in.stub) {
		in.start, in.end = 0, copy(in.stub[:], in.buffer[in.start:in.end])
		release(in.buffer)
		in.buffer = nil
	}
}

func release(buffer []byte) {
	if len(buffer) == largeBufferSize {
		largeBuffers.Put((*[largeBufferSize]byte)(buffer))
	} else {
		smallBuffers.Put((*[smallBufferSize]byte)(buffer))
	}
}
