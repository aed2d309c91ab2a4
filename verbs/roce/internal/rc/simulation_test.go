package rc

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const (
	mtu     = wire.MinMTU
	works   = 24
	slot    = 8 * mtu
	latency = 50 * time.Microsecond
)

// An end has, for each work of each end, a slot in which its data starts and one in which it lands.
type end struct {
	*Conn
	t            *testing.T
	peer         *end
	window       int
	cq           verbs.CQ
	mr           verbs.MR
	memory       []byte
	posted       []verbs.SendRequest
	completed    int
	receivesLeft []int // the peer's works that still need one posted
	receivesDue  []int
}

type area int

const (
	sent area = iota
	readFrom
	arrivals
	readInto
	areas
)

func (e *end) bytes(a area, work, length int) []byte { return e.memory[offsetOf(a, work):][:length] }
func offsetOf(a area, work int) int                  { return (int(a)*works + work) * slot }

func newEnd(t *testing.T, config Config) *end {
	var device soft.Device
	e := &end{t: t, memory: make([]byte, offsetOf(areas, 0))}
	pd, err := device.CreatePD()
	testenv.Must(t, err)
	e.cq, err = device.CreateCQ(4 * works)
	testenv.Must(t, err)
	e.mr, err = pd.Register(e.memory, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite|verbs.RemoteAtomic)
	testenv.Must(t, err)
	qp, err := device.NewQP(verbs.QPConfig{PD: pd, SendCQ: e.cq, RecvCQ: e.cq, SendDepth: works, RecvDepth: works, MaxSGEs: 2}, verbs.ImmediateData|verbs.Atomics)
	testenv.Must(t, err)
	qp.Establish(config.ORD)
	e.Conn = New(qp, config, new(verbs.PacketCounters), 0)
	return e
}

func (e *end) list(memory []byte, cut int) []verbs.SGE {
	return []verbs.SGE{{Bytes: memory[:cut], Key: e.mr.LocalKey()}, {Bytes: memory[cut:], Key: e.mr.LocalKey()}}
}

func (e *end) postAll(random *rand.Rand) {
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(e.memory[:offsetOf(arrivals, 0)])
	for i := range works {
		length := []int{0, mtu, 3 * mtu, random.IntN(mtu), random.IntN(slot), slot}[random.IntN(6)]
		r := verbs.SendRequest{ID: uint64(i), Op: []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpWriteImmediate, verbs.OpRead}[random.IntN(4)]}
		local, remote := sent, arrivals
		if r.Op == verbs.OpRead {
			local, remote = readInto, readFrom
		} else if r.Op != verbs.OpWrite {
			e.peer.receivesLeft = append(e.peer.receivesLeft, i)
		}
		r.Local, r.Remote = e.list(e.bytes(local, i, length), random.IntN(length+1)), e.peer.mr.Remote().Add(offsetOf(remote, i))
		e.posted = append(e.posted, r)
	}
	_, err := e.qp.Enqueue(e.posted)
	testenv.Must(e.t, err)
}

func (e *end) postReceives(count int) {
	for ; count > 0 && len(e.receivesLeft) > 0; count-- {
		i := e.receivesLeft[0]
		e.receivesLeft, e.receivesDue = e.receivesLeft[1:], append(e.receivesDue, i)
		_, err := e.qp.PostRecv([]verbs.RecvRequest{{ID: uint64(i), Local: e.list(e.bytes(arrivals, i, slot), 100)}})
		testenv.Must(e.t, err)
	}
}

// reap checks each completion, and then clears the data, so that a second delivery would show.
func (e *end) reap() {
	var out [2 * works]verbs.Completion
	n, err := e.cq.Poll(out[:])
	testenv.Must(e.t, cmp.Or(err, e.Err()))
	for _, c := range out[:n] {
		i := int(c.ID)
		if c.Op == verbs.OpRecv {
			r := e.peer.posted[i]
			testenv.Equal(e.t, "the receive", i, e.receivesDue[0])
			testenv.Equal(e.t, "its length", c.Length, len(r.Local[0].Bytes)+len(r.Local[1].Bytes))
			testenv.Equal(e.t, "having immediate data", c.HasImmediate, r.Op == verbs.OpWriteImmediate)
			e.receivesDue = e.receivesDue[1:]
			continue
		}
		testenv.Equal(e.t, "the work that completed", i, e.completed)
		e.completed++
		got, want := e.peer.bytes(arrivals, i, c.Length), e.bytes(sent, i, c.Length)
		if c.Op == verbs.OpRead {
			got, want = e.bytes(readInto, i, c.Length), e.peer.bytes(readFrom, i, c.Length)
		}
		testenv.Equal(e.t, "having the data", bytes.Equal(got, want), true)
		clear(got)
	}
}

type flight struct {
	due    time.Duration
	to     *end
	packet []byte
	marked bool
}

// A network is two ends, a clock, and the packets between them in the order of their arrival.
type network struct {
	*rand.Rand
	ends    [2]*end
	now     time.Duration
	flights []flight
	// trouble is the chance of each of loss, duplication and delay.
	trouble float64
	batch   *wire.Batch
}

func newNetwork(t *testing.T, seed uint64, trouble float64, batch *wire.Batch) *network {
	n := &network{Rand: rand.New(rand.NewPCG(seed, 0)), trouble: trouble, batch: batch}
	// Each direction wraps, and a Read takes from one request to several.
	psns, reads := [2]wire.PSN{wire.PSN(0).Add(-n.IntN(50)), wire.PSN(0).Add(-n.IntN(50))}, 1+n.IntN(4)
	for i := range n.ends {
		n.ends[i] = newEnd(t, Config{
			MTU: mtu, SendPSN: psns[i], ReceivePSN: psns[1-i], IRD: reads, ORD: reads,
			AckTimeout: time.Duration(1+2*n.IntN(2)) * time.Millisecond, // with an early wait, or too short for one
			Retries:    16,
		})
		n.ends[i].window = CostOf(1, mtu) * (1 + n.IntN(40))
	}
	n.ends[0].peer, n.ends[1].peer = n.ends[1], n.ends[0]
	return n
}

func (n *network) transmit(e *end) {
	for {
		n.batch.Reset(netip.AddrPortFrom(netip.IPv6Loopback(), wire.Port), netip.IPv6Loopback(), false)
		e.Transmit(n.batch, e.window-e.InFlight(), n.now)
		if len(n.batch.Runs()) == 0 {
			return
		}
		for _, run := range n.batch.Runs() {
			n.launch(e.peer, run.Bytes)
			if n.Float64() < n.trouble {
				n.launch(e.peer, run.Bytes)
			}
		}
	}
}

func (n *network) launch(to *end, packet []byte) {
	f := flight{due: n.now + latency, to: to, packet: bytes.Clone(packet)}
	if n.Float64() < n.trouble {
		f.due += time.Duration(n.IntN(2000)) * time.Microsecond
	}
	if n.Float64() >= n.trouble {
		at, _ := slices.BinarySearchFunc(n.flights, f.due+1, func(f flight, due time.Duration) int { return cmp.Compare(f.due, due) })
		n.flights = slices.Insert(n.flights, at, f)
	}
}

// step moves the clock to the next event.
func (n *network) step() {
	next := time.Duration(math.MaxInt64)
	for _, e := range n.ends {
		n.transmit(e)
		next = min(next, e.Deadline())
	}
	if len(n.flights) > 0 {
		next = min(next, n.flights[0].due)
	}
	n.now = max(n.now, next)
	for burst := 1 + n.IntN(8); burst > 0 && len(n.flights) > 0 && n.flights[0].due <= n.now; burst-- {
		var h wire.Header
		f := n.flights[0]
		payload, err := h.Parse(f.packet)
		testenv.Must(f.to.t, err)
		n.flights = n.flights[1:]
		f.to.Receive(&h, payload, false, n.now)
	}
	for _, e := range n.ends {
		e.Expire(n.now)
	}
}

func (n *network) run(t *testing.T) {
	a, b := n.ends[0], n.ends[1]
	a.postAll(n.Rand)
	b.postAll(n.Rand)
	for steps := 0; a.completed < works || b.completed < works || len(n.flights) > 0; steps++ {
		testenv.Equal(t, "being stuck", steps > 100_000, false)
		for _, e := range n.ends {
			if n.trouble == 0 {
				e.postReceives(works)
			} else if n.IntN(10) == 0 {
				e.postReceives(1)
			}
		}
		n.step()
		a.reap()
		b.reap()
	}
	for _, e := range n.ends {
		testenv.Equal(t, "what is left over", [4]int{len(e.receivesLeft), len(e.receivesDue), e.InFlight(), e.reads.Len()}, [4]int{})
		landed := e.memory[offsetOf(arrivals, 0):]
		testenv.Equal(t, "the bytes that were delivered twice", len(landed)-bytes.Count(landed, []byte{0}), 0)
	}
}

func TestEveryByteArrivesOnceAndInOrder(t *testing.T) {
	var met verbs.PacketCounters
	batch := new(wire.Batch)
	for seed := range uint64(1000) {
		t.Run("", func(t *testing.T) {
			n := newNetwork(t, seed, 0.1, batch)
			n.run(t)
			met = *stats.SumPackets(&met, n.ends[0].counters)
		})
	}
	least := min(met.Retransmitted, met.Timeouts, met.Duplicates, met.OutOfSequence, met.NAKsSent.Sequence, met.NAKsReceived.NotReady)
	testenv.Equal(t, fmt.Sprintf("having met every kind of trouble in %+v", met), least > 500, true)
}

// Writes lie between them, whose acknowledgements must not stand in for a lost answer.
func TestARepeatedAtomicIsDoneOnce(t *testing.T) {
	batch, repeats := new(wire.Batch), uint64(0)
	for seed := range uint64(500) {
		n := newNetwork(t, seed, 0.15, batch)
		a, b := n.ends[0], n.ends[1]
		word, want := uint64(0), make([]uint64, works)
		for i := range works {
			r := verbs.SendRequest{Local: a.list(a.bytes(readInto, i, 8), 8)[:1], Remote: b.mr.Remote()}
			want[i] = word
			switch n.IntN(4) {
			case 0:
				r.Op, r.Remote, want[i] = verbs.OpWrite, r.Remote.Add(slot), 0
			case 1:
				r.Op, r.CompareAdd, r.Swap = verbs.OpCompareSwap, word, word+100
				word += 100
			default:
				r.Op, r.CompareAdd = verbs.OpFetchAdd, 3
				word += 3
			}
			_, err := a.qp.Enqueue([]verbs.SendRequest{r})
			testenv.Must(t, err)
		}
		var out [works]verbs.Completion
		for done := 0; done < works || len(n.flights) > 0; n.step() {
			polled, err := a.cq.Poll(out[:])
			testenv.Must(t, cmp.Or(err, a.Err(), b.Err()))
			done += polled
		}
		for i, original := range want {
			testenv.Equal(t, "what an atomic found", binary.NativeEndian.Uint64(a.bytes(readInto, i, 8)), original)
		}
		testenv.Equal(t, "the word", binary.NativeEndian.Uint64(b.memory), word)
		repeats += b.counters.Retransmitted
	}
	testenv.Equal(t, "having answered many again", repeats > 500, true)
}

func TestCleanLinkSeesNoRetransmission(t *testing.T) {
	batch := new(wire.Batch)
	for seed := range uint64(100) {
		n := newNetwork(t, seed, 0, batch)
		n.run(t)
		a, b := n.ends[0].counters, n.ends[1].counters
		testenv.Equal(t, "the counters", *a, verbs.PacketCounters{Sent: b.Received, Received: b.Sent})
	}
}

func TestIdleConnectionFindsThatItsPeerHasGone(t *testing.T) {
	n := newNetwork(t, 1, 0, new(wire.Batch))
	for n.now < time.Minute {
		n.step()
	}
	a := n.ends[0]
	a.reap()
	testenv.Equal(t, "having sent only a few keepalives", a.counters.Sent > 0 && a.counters.Sent <= 12, true)
	for n.trouble = 1; a.Err() == nil && n.now < time.Hour; {
		n.step()
	}
	testenv.Fails(t, a.Err(), unix.ETIMEDOUT, "sent 17 times")
	testenv.Equal(t, "the timeouts", a.counters.Timeouts, 17)
}
