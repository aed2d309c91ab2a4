package probe

// Flows carry packets that nothing retransmits, so the receiver's count shows the direction, the flow and the size
// of every packet that is lost. The doctor uses them as UDP (udp.go) and as RDMA datagrams (datagram.go).

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math/bits"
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
	// FlowCount flows meet one bad path in 16 in 59 of 60 runs, in each direction.
	FlowCount = 64
	// AllFlows has every flow.
	AllFlows = FlowMask(1<<FlowCount - 1)
	// FlowDepth is how many packets a flow can keep until they are counted.
	FlowDepth = 8
	// BurstPerFlow is the most packets of one burst on one flow. It leaves room for the late packets of the burst before.
	BurstPerFlow = FlowDepth / 2

	// SmallestPacket fits any path.
	SmallestPacket = 128
	// LargestPacket is above the MTU of any Ethernet.
	LargestPacket = 16 << 10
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

func (m FlowMask) members() (flows []int) {
	for ; m != 0; m &= m - 1 {
		flows = append(flows, bits.TrailingZeros64(uint64(m)))
	}
	return flows
}

// FlowAddrs is what the other end must know to send to an end's flows.
type FlowAddrs struct {
	// Numbers are UDP ports, or QP numbers.
	Numbers [FlowCount]uint32
	QKey    uint32
	LID     uint16
}

// Flows are FlowCount paths to one peer, each with a source port of its own. They have no goroutine. A packet that
// arrives waits in the kernel or the NIC until it is asked for, so a busy CPU loses nothing.
type Flows interface {
	Addrs() FlowAddrs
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
	members := b.Flows.members()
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

// Check refuses a burst that flows for packets of up to largest bytes cannot send. A burst may come from a stranger.
func (b Burst) Check(largest int) error {
	const maxFirst = 1 << 24
	fits := func(size int) bool { return size >= SmallestPacket && size <= largest }
	isInRange := b.First >= 0 && b.First <= maxFirst && b.Count >= 0 && b.Count <= b.Flows.Count()*BurstPerFlow
	if !isInRange || !fits(b.Size) || b.Large != 0 && !fits(b.Large) || b.Bytes() > maxBurstBytes {
		return errors.New("that burst is outside the limits")
	}
	return nil
}

// FillPayload writes the number of the batch, a pattern, and a CRC of both.
func FillPayload(payload []byte, batch uint32) {
	end := len(payload) - crc32.Size
	for i := range end {
		payload[i] = byte(i*7) + byte(batch)
	}
	binary.BigEndian.PutUint32(payload, batch)
	binary.BigEndian.PutUint32(payload[end:], crc32.ChecksumIEEE(payload[:end]))
}

// A Tally counts the packets of one batch that have arrived.
type Tally struct {
	Arrived   [FlowCount]uint16
	Corrupted uint16
}

// Add counts a packet, unless it is an intact packet of another batch.
func (t *Tally) Add(batch uint32, flow int, payload []byte) {
	end := len(payload) - crc32.Size
	switch {
	case end < 4 || crc32.ChecksumIEEE(payload[:end]) != binary.BigEndian.Uint32(payload[end:]):
		t.Corrupted++
	case binary.BigEndian.Uint32(payload) == batch:
		t.Arrived[flow]++
	}
}

// Intact returns the number of packets that arrived unchanged.
func (t *Tally) Intact() (sum int) {
	for _, count := range t.Arrived {
		sum += int(count)
	}
	return sum
}

// Heard returns the flows on which a packet arrived unchanged.
func (t *Tally) Heard() (flows FlowMask) {
	for flow, count := range t.Arrived {
		if count > 0 {
			flows |= 1 << flow
		}
	}
	return flows
}
