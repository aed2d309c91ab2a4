package wire

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"sync"
)

// A Flow computes the ICRC of packets between two addresses. That covers the IP and UDP headers,
// which a socket does not show, so it rebuilds them. Keep one on the heap, and use it from one goroutine.
type Flow struct {
	source netip.AddrPort
	dest   netip.Addr
	// masked is what the CRC covers from its start, with ones for what a router may change.
	masked [shortPacket]byte
	udpAt  int
}

const (
	ipAt, udpLen = 8, 8
	// shortPacket is how much is put in one piece with the headers, since one pass is quicker than two.
	shortPacket = 256
)

// Set says where the packets come from, and where they go.
func (f *Flow) Set(source netip.AddrPort, dest netip.Addr) {
	if source != f.source || dest != f.dest {
		f.rebuild(source, dest)
	}
}

func (f *Flow) rebuild(source netip.AddrPort, dest netip.Addr) {
	f.source, f.dest = source, dest
	const udp, dontFragment = 17, 0x40
	b := be.AppendUint64(f.masked[:0], 1<<64-1)
	if dest.Is4() {
		from, to := source.Addr().As4(), dest.As4()
		b = append(b, 0x45, 0xff, 0, 0, 0, 0, dontFragment, 0, 0xff, udp, 0xff, 0xff)
		b = append(append(b, from[:]...), to[:]...)
	} else {
		from, to := source.Addr().As16(), dest.As16()
		b = append(b, 0x6f, 0xff, 0xff, 0xff, 0, 0, udp, 0xff)
		b = append(append(b, from[:]...), to[:]...)
	}
	f.udpAt = len(b)
	be.PutUint64(f.masked[f.udpAt:], uint64(source.Port())<<48|Port<<32|0xffff)
}

// sum returns the ICRC that packet should end with. Only IPv4 has an ID.
func (f *Flow) sum(packet []byte, id uint16) uint32 {
	length := uint16(udpLen + len(packet))
	if f.dest.Is4() {
		be.PutUint32(f.masked[ipAt+2:], uint32(20+length)<<16|uint32(id))
	} else {
		be.PutUint16(f.masked[ipAt+4:], length)
	}
	be.PutUint16(f.masked[f.udpAt+4:], length)
	packet = packet[:len(packet)-icrcLen]
	start := f.udpAt + udpLen
	copied := copy(f.masked[start:shortPacket], packet)
	f.masked[start+4] = 0xff
	sum := crc32.ChecksumIEEE(f.masked[:start+copied])
	if copied == len(packet) {
		return sum
	}
	return crc32.Update(sum, crc32.IEEETable, packet[copied:])
}

func (f *Flow) seal(packet []byte, id uint16) {
	binary.LittleEndian.PutUint32(packet[len(packet)-icrcLen:], f.sum(packet, id))
}

// Check reports whether a packet that [Header.Parse] has taken is undamaged.
//
// A socket hides the IPv4 ID. But a CRC is linear, so the difference from the ICRC for ID 0, run back
// to the ID's place, must fit its 16 bits. Random damage therefore passes once in 65,536 times.
func (f *Flow) Check(packet []byte) bool {
	difference := f.sum(packet, 0) ^ binary.LittleEndian.Uint32(packet[len(packet)-icrcLen:])
	if difference == 0 || !f.dest.Is4() {
		return difference == 0
	}
	return multiply(difference, rewinds()[(len(packet)+fromID)/4])>>16 == 0
}

// fromID is how many more bytes the CRC covers from the ID on than a packet has.
const fromID = 16 + udpLen - icrcLen

// one is the polynomial 1, in the CRC's order of bits.
const one = 1 << 31

// rewinds has x^(-32n) at n: the factor that runs a CRC back over n words.
var rewinds = sync.OnceValue(func() []uint32 {
	factors, factor := make([]uint32, (MaxPacket+fromID)/4+1), uint32(one)
	for n := range factors {
		factors[n] = factor
		for range 32 {
			carry := factor >> 31
			factor = (factor^crc32.IEEE&-carry)<<1 | carry
		}
	}
	return factors
})

// multiply works modulo the CRC's polynomial.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.IEEE&-(b&1)
	}
	return product
}
