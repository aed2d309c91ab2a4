package doctor

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math/bits"
)

// A medium is a kind of packet that nothing repeats.
type medium string

const (
	// plainIP is UDP. Its sizes are those of whole IP packets.
	plainIP medium = "ip"
	// rdma is unreliable datagrams. Its sizes are those of the data, as with a path MTU.
	rdma medium = "rdma"
)

const (
	// flowCount is enough to meet one bad path in 16, on all but one run in 60, in each direction.
	flowCount = 64
	allFlows  = flowSet(1<<flowCount - 1)
	// flowDepth is how many packets a flow holds until they are counted. A burst has half of that at most.
	flowDepth = 8

	smallSize, largestSize = 128, 16 << 10
	maxBurstBytes          = 1 << 20
)

// A flowSet has a bit for each flow.
type flowSet uint64

func (s flowSet) count() int { return bits.OnesCount64(uint64(s)) }

func (s flowSet) members() (flows []int) {
	for ; s != 0; s &= s - 1 {
		flows = append(flows, bits.TrailingZeros64(uint64(s)))
	}
	return flows
}

// flowAddrs is what the other end must know of an end's flows.
type flowAddrs struct {
	// Numbers are UDP ports, or QP numbers.
	Numbers [flowCount]uint32
	QKey    uint32
	LID     uint16
}

// flows are so many ways to the peer, each with a source port of its own. They have no goroutine: what arrives
// waits in the kernel or the NIC until it is asked for, so a busy CPU loses nothing.
type flows interface {
	addrs() flowAddrs
	join(peer flowAddrs) error
	// send gives each packet of the burst to the network.
	send(ctx context.Context, train uint32, b burst) error
	// receive calls each for all that has arrived.
	receive(each func(flow int, payload []byte)) error
	// overflows counts what had no room here.
	overflows() uint64
	close()
}

// A burst is part of a train. The train's packets take the flows in turn.
type burst struct {
	Flows        flowSet
	First, Count int
	// Every ninth packet has the size Large, unless that is 0. Nine is prime to the number of flows.
	Size, Large int
}

func (b burst) each(do func(flow, size int) error) error {
	members := b.Flows.members()
	for i := b.First; i < b.First+b.Count; i++ {
		size := b.Size
		if b.Large != 0 && i%9 == 0 {
			size = b.Large
		}
		if err := do(members[i%len(members)], size); err != nil {
			return err
		}
	}
	return nil
}

func (b burst) bytes() int { return b.Count*b.Size + (b.Count/9+1)*b.Large }

func (b burst) check(largest int) error {
	fits := func(size int) bool { return size >= smallSize && size <= largest }
	if b.First < 0 || b.First > 1<<24 || b.Count < 0 || b.Count > b.Flows.count()*flowDepth/2 || !fits(b.Size) || b.Large != 0 && !fits(b.Large) || b.bytes() > maxBurstBytes {
		return errors.New("that burst is outside the limits")
	}
	return nil
}

// fillPayload writes the number of the train, a pattern, and a CRC of both.
func fillPayload(payload []byte, train uint32) {
	end := len(payload) - 4
	for i := range end {
		payload[i] = byte(i*7) + byte(train)
	}
	binary.BigEndian.PutUint32(payload, train)
	binary.BigEndian.PutUint32(payload[end:], crc32.ChecksumIEEE(payload[:end]))
}

// A tally is what has arrived of one train.
type tally struct {
	Arrived [flowCount]uint16
	Damaged uint16
}

func (t *tally) add(train uint32, flow int, payload []byte) {
	end := len(payload) - 4
	switch {
	case end < 4 || crc32.ChecksumIEEE(payload[:end]) != binary.BigEndian.Uint32(payload[end:]):
		t.Damaged++
	case binary.BigEndian.Uint32(payload) == train:
		t.Arrived[flow]++
	}
}

func (t *tally) intact() (sum int) {
	for _, count := range t.Arrived {
		sum += int(count)
	}
	return sum
}

func (t *tally) heard() (flows flowSet) {
	for flow, count := range t.Arrived {
		if count > 0 {
			flows |= 1 << flow
		}
	}
	return flows
}
