package wire

import "net/netip"

const (
	// MaxRuns is the most runs in a batch.
	MaxRuns = 64

	batchBytes = 136 << 10 // two messages of 64 KiB, with their headers
	// What Linux takes in one datagram that it is to cut up.
	maxRunPackets, maxRunBytes = 64, 65000
)

// A Run is packets that the kernel can cut out of one datagram: all have Size bytes, except that
// the last may have fewer. It gives them the IPv4 IDs 0, 1, 2 and so on.
type Run struct {
	Bytes []byte
	Size  int
}

// IsCNP reports whether the run is one. A CNP has no other packet with it, so that it can have a TOS of its own.
func (r *Run) IsCNP() bool { return Opcode(r.Bytes[0]) == CNP }

// A Batch is the packets for one system call.
type Batch struct {
	flow    Flow
	join    bool
	runs    [MaxRuns]Run
	count   int
	used    int
	pending []byte
	buffer  [batchBytes]byte
}

// Reset empties the batch, and says where its packets go. Unless join is set, each packet is a run of its own.
func (b *Batch) Reset(source netip.AddrPort, dest netip.Addr, join bool) {
	b.flow.Set(source, dest)
	b.Empty(join)
}

// Empty is Reset for more packets between the same addresses.
func (b *Batch) Empty(join bool) { b.join, b.count, b.used = join, 0, 0 }

// Runs returns what has been added.
func (b *Batch) Runs() []Run { return b.runs[:b.count] }

// HasRoom reports whether so many more packets are sure to fit.
func (b *Batch) HasRoom(packets int) bool {
	return b.count+packets <= MaxRuns && b.used+packets*MaxPacket <= batchBytes
}

// Begin starts a packet, for which there must be room. The caller fills in the payload and calls Finish.
func (b *Batch) Begin(h *Header, payloadLen int) (payload []byte) {
	b.pending = b.buffer[b.used:][:h.packetLen(payloadLen)]
	return h.put(b.pending, payloadLen)
}

// Finish adds the packet that Begin started.
func (b *Batch) Finish() {
	packet := b.pending
	b.used += len(packet)
	if b.join && b.count > 0 && Opcode(packet[0]) != CNP && !b.runs[b.count-1].IsCNP() {
		run := &b.runs[b.count-1]
		before, total := len(run.Bytes)/run.Size, len(run.Bytes)+len(packet)
		if len(packet) <= run.Size && before*run.Size == len(run.Bytes) && before < maxRunPackets && total <= maxRunBytes {
			b.flow.seal(packet, uint16(before))
			run.Bytes = run.Bytes[:total]
			return
		}
	}
	b.flow.seal(packet, 0)
	b.runs[b.count] = Run{Bytes: packet, Size: len(packet)}
	b.count++
}

// Add is Begin and Finish for a payload in one piece.
func (b *Batch) Add(h *Header, payload []byte) {
	copy(b.Begin(h, len(payload)), payload)
	b.Finish()
}
