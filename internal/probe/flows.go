package probe

// Flows carry packets that nothing retransmits, so the receiver's count shows the direction, the flow and the size
// of every packet that is lost. The doctor uses them as UDP (udp.go) and as RDMA datagrams (datagram.go).

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

// A Medium is a kind of packet that nothing retransmits.
type Medium string

const (
	// PlainIP is UDP. Its sizes are those of whole IP packets.
	PlainIP Medium = "ip"
	// RDMA is unreliable datagrams. Its sizes are those of the payload, as with a path MTU.
	RDMA Medium = "rdma"
)

const (
	// FlowCount is the most flows that are open at once. That many meet one bad path in 16 in 59 of 60 runs, in each direction.
	FlowCount = 64
	// AllFlows has every flow.
	AllFlows = FlowMask(1<<FlowCount - 1)
	// FlowDepth is the most packets that a flow can keep until they are counted.
	FlowDepth = 8
	// BurstPerFlow is the most packets of one burst on one flow. It leaves room for the late packets of the burst before.
	BurstPerFlow = FlowDepth / 2

	// SmallestPacket fits any path.
	SmallestPacket = 128
	// LargestPacket is above the MTU of any Ethernet.
	LargestPacket = 16 << 10
	// FirstChosenPort is above the ports that Linux gives to sockets, so a flow that chooses its port will find it free.
	FirstChosenPort = 61000

	maxBurstBytes = 1 << 20
	// largeEvery is how often a burst of mixed sizes has a large packet. It is prime to FlowCount, so each flow gets some.
	largeEvery = 9
)

// PathMTUs returns the payload sizes that RoCE and InfiniBand allow, in ascending order.
func PathMTUs() []int { return []int{256, 512, 1024, 2048, 4096} }

// A FlowMask has a bit for each flow.
type FlowMask uint64

// Count returns the number of flows in the mask.
func (m FlowMask) Count() int { return bits.OnesCount64(uint64(m)) }

// Members returns the flows of the mask, in order.
func (m FlowMask) Members() (flows []int) {
	for ; m != 0; m &= m - 1 {
		flows = append(flows, bits.TrailingZeros64(uint64(m)))
	}
	return flows
}

// A FlowSpec describes flows.
type FlowSpec struct {
	Medium Medium
	// Largest is the size of the largest packet.
	Largest int
	// Count is the number of flows, and Depth is how many packets each can keep. On a NIC those packets need locked memory.
	Count, Depth int
	Class        host.Class `json:",omitzero"`
	// FirstPort, unless 0, is the source port of the first flow. The other flows take the ports that follow it.
	FirstPort uint16 `json:",omitempty"`
}

// SourcePort returns the port that a flow asks for, or 0 for any port.
func (s FlowSpec) SourcePort(flow int) uint16 {
	if s.FirstPort == 0 {
		return 0
	}
	return s.FirstPort + uint16(flow)
}

// All returns the mask that has every flow.
func (s FlowSpec) All() FlowMask { return AllFlows >> (FlowCount - s.Count) }

// Check refuses flows that cannot be opened. A spec may come from a stranger.
func (s FlowSpec) Check() error {
	fitsUDP := s.Medium == PlainIP && s.Largest >= SmallestPacket && s.Largest <= LargestPacket
	fitsRDMA := s.Medium == RDMA && slices.Contains(PathMTUs(), s.Largest)
	fitsPorts := s.FirstPort == 0 || s.FirstPort >= verbs.FirstFlowPort && int(s.FirstPort)+s.Count-1 <= math.MaxUint16
	if !fitsUDP && !fitsRDMA || !fitsPorts || s.Count < 1 || s.Count > FlowCount || s.Depth < 1 || s.Depth > FlowDepth {
		return errors.New("there are no such flows")
	}
	return nil
}

// FlowAddrs is what the other end must know to send to an end's flows.
type FlowAddrs struct {
	// Numbers are UDP ports, or QP numbers.
	Numbers []uint32
	QKey    uint32 `json:",omitempty"`
	LID     uint16 `json:",omitempty"`
	// GID is set only on InfiniBand.
	GID netip.Addr `json:",omitzero"`
}

// Flows are paths to one peer, each with a source port of its own. They have no goroutine. A packet that
// arrives waits in the kernel or the NIC until it is asked for, so a busy CPU loses nothing.
type Flows interface {
	Addrs() FlowAddrs
	// Join needs as many flows of the peer as there are here.
	Join(peer FlowAddrs) error
	// Send gives each packet of the burst to the network.
	Send(ctx context.Context, b Burst) error
	// Receive calls each for every packet that has arrived.
	Receive(each func(flow int, payload []byte)) error
	// Overflows counts the packets that found no room in these flows.
	Overflows() uint64
	Close()
}

// A Burst is part of a numbered batch of packets. The packets of the batch take the flows in turn.
type Burst struct {
	Batch        uint32
	Flows        FlowMask `json:",omitempty"`
	First, Count int      `json:",omitempty"`
	// Every ninth packet has the size Large, unless Large is 0.
	Size, Large int `json:",omitempty"`
}

// Each calls send with the flow and the size of each packet.
func (b Burst) Each(send func(flow, size int) error) error {
	members := b.Flows.Members()
	for i := b.First; i < b.First+b.Count; i++ {
		size := b.Size
		if b.Large != 0 && i%largeEvery == 0 {
			size = b.Large
		}
		if err := send(members[i%len(members)], size); err != nil {
			return err
		}
	}
	return nil
}

// Bytes is an upper bound for the size of the burst.
func (b Burst) Bytes() int { return b.Count*b.Size + (b.Count/largeEvery+1)*b.Large }

// Check refuses a burst that such flows cannot send. A burst may come from a stranger.
func (b Burst) Check(flows FlowSpec) error {
	const maxFirst = 1 << 24
	fits := func(size int) bool { return size >= SmallestPacket && size <= flows.Largest }
	isInRange := b.First >= 0 && b.First <= maxFirst && b.Count >= 0 && b.Count <= b.Flows.Count()*flows.Depth && b.Flows&^flows.All() == 0
	if !isInRange || !fits(b.Size) || b.Large != 0 && !fits(b.Large) || b.Bytes() > maxBurstBytes {
		return errors.New("that burst is outside the limits")
	}
	return nil
}

// FillPayload writes the number of the batch, a pattern, and a CRC of both.
func FillPayload(payload []byte, batch uint32) {
	end := len(payload) - crc32.Size
	const period = 256
	for i := range min(end, period) {
		payload[i] = byte(i*7) + byte(batch)
	}
	for filled := period; filled < end; filled *= 2 {
		copy(payload[filled:end], payload[:filled])
	}
	binary.BigEndian.PutUint32(payload, batch)
	binary.BigEndian.PutUint32(payload[end:], crc32.ChecksumIEEE(payload[:end]))
}

// A Tally counts the packets of one batch that have arrived.
type Tally struct {
	// Heard has the flows on which a packet has arrived unchanged.
	Heard             FlowMask `json:",omitempty"`
	Intact, Corrupted int      `json:",omitempty"`
	// ByFlow divides Intact among the flows. It is sent only on request.
	ByFlow [FlowCount]int `json:"-"`
}

// Add counts a packet, unless it is an intact packet of another batch.
func (t *Tally) Add(batch uint32, flow int, payload []byte) {
	end := len(payload) - crc32.Size
	switch {
	case end < 4 || crc32.ChecksumIEEE(payload[:end]) != binary.BigEndian.Uint32(payload[end:]):
		t.Corrupted++
	case binary.BigEndian.Uint32(payload) == batch:
		t.Intact++
		t.ByFlow[flow]++
		t.Heard |= 1 << flow
	}
}
