package rc

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A bottleneck is a path whose slowest link takes perPacket for each of the sender's packets.
type bottleneck struct {
	roundTrip, perPacket time.Duration
	// Its queue drops what would make it longer than holds, and marks what makes it longer than marksAt, unless that is 0.
	holds, marksAt int
}

// A stream is endless Writes over a bottleneck, within a PathWindow.
type stream struct {
	bottleneck
	sender, receiver *end
	window           PathWindow
	batch            *wire.Batch
	now, busyUntil   time.Duration
	out, back        []flight
	longestQueue     int
}

var packetCost = CostOf(1, mtu)

func newStream(t *testing.T, path bottleneck, mostPackets int) *stream {
	config := Config{MTU: mtu, AckTimeout: 100 * time.Millisecond, Retries: 7}
	s := &stream{bottleneck: path, sender: newEnd(t, config), receiver: newEnd(t, config), window: NewPathWindow(40 * packetCost), batch: new(wire.Batch)}
	s.window.Limit(mostPackets * packetCost)
	s.post(works)
	return s
}

func (s *stream) post(count int) {
	for range count {
		_, err := s.sender.qp.Enqueue([]verbs.SendRequest{{Op: verbs.OpWrite, Local: s.sender.list(s.sender.memory[:256*mtu], 0), Remote: s.receiver.mr.Remote()}})
		testenv.Must(s.sender.t, err)
	}
}

func (s *stream) packetsOf(e *end) []wire.Run {
	s.batch.Reset(netip.AddrPortFrom(netip.IPv6Loopback(), wire.Port), netip.IPv6Loopback(), false)
	e.Transmit(s.batch, s.window.Size()-e.InFlight(), s.now)
	return s.batch.Runs()
}

func (s *stream) send() {
	for runs := s.packetsOf(s.sender); len(runs) > 0; runs = s.packetsOf(s.sender) {
		for _, run := range runs {
			queue := int(max(s.busyUntil-s.now, 0) / s.perPacket)
			s.longestQueue = max(s.longestQueue, queue)
			if queue < s.holds {
				s.busyUntil = max(s.busyUntil, s.now) + s.perPacket
				s.out = append(s.out, flight{due: s.busyUntil + s.roundTrip/2, packet: bytes.Clone(run.Bytes), marked: s.marksAt > 0 && queue > s.marksAt})
			}
		}
	}
	s.window.Update(s.sender.TakeFeedback(), s.sender.InFlight() >= s.window.Size(), s.now)
	for _, run := range s.packetsOf(s.receiver) {
		s.back = append(s.back, flight{due: s.now + s.roundTrip/2, packet: bytes.Clone(run.Bytes)})
	}
}

func (s *stream) deliver(flights []flight, to *end) (rest []flight) {
	for ; len(flights) > 0 && flights[0].due <= s.now; flights = flights[1:] {
		var h wire.Header
		payload, err := h.Parse(flights[0].packet)
		testenv.Must(to.t, err)
		to.Receive(&h, payload, flights[0].marked, s.now)
	}
	return flights
}

// run returns the share of the link's rate that has been of use.
func (s *stream) run(length time.Duration) float64 {
	var done [works]verbs.Completion
	before := s.receiver.expected
	for until := s.now + length; s.now < until; s.now += 5 * time.Microsecond {
		s.send()
		s.out, s.back = s.deliver(s.out, s.receiver), s.deliver(s.back, s.sender)
		s.sender.Expire(s.now)
		n, err := s.sender.cq.Poll(done[:])
		testenv.Must(s.sender.t, cmp.Or(err, s.sender.Err(), s.receiver.Err()))
		s.post(n)
	}
	return float64(s.receiver.expected.Sub(before)) / float64(length/s.perPacket)
}

func (s *stream) holdsThat(what string, isSo bool, use float64) {
	s.sender.t.Helper()
	testenv.Equal(s.sender.t, fmt.Sprintf("%s over %+v, with a use of %.2f, a queue of %d and %+v", what, s.bottleneck, use, s.longestQueue, *s.sender.counters), isSo, true)
}

func TestWindowFillsACleanPathAndNoQueue(t *testing.T) {
	for _, path := range []bottleneck{
		{roundTrip: 20 * time.Microsecond, perPacket: 4 * time.Microsecond, holds: 200},
		{roundTrip: 20 * time.Microsecond, perPacket: 400 * time.Microsecond, holds: 100},
		{roundTrip: time.Millisecond, perPacket: 2 * time.Microsecond, holds: 400},
		{roundTrip: 10 * time.Millisecond, perPacket: 20 * time.Microsecond, holds: 400},
	} {
		s := newStream(t, path, 5000)
		s.run(40 * path.roundTrip)
		use := s.run(max(20*path.roundTrip, 500*path.perPacket))
		s.holdsThat("filling the link with no loss", use > 0.9 && s.sender.counters.Retransmitted == 0, use)
	}
}

func TestWindowKeepsWithinThePeersBuffer(t *testing.T) {
	s := newStream(t, bottleneck{roundTrip: time.Millisecond, perPacket: time.Microsecond, holds: 1000}, 200)
	s.run(40 * time.Millisecond)
	testenv.Equal(t, "the packets in flight", s.sender.InFlight()/packetCost, 200)
	s.window.Limit(10 * packetCost) // which is less than it began with
	s.run(4 * time.Millisecond)
	testenv.Equal(t, "the packets in flight", s.sender.InFlight()/packetCost, 10)
}

func TestWindowFallsForAShallowQueue(t *testing.T) {
	s := newStream(t, bottleneck{roundTrip: 100 * time.Microsecond, perPacket: 2 * time.Microsecond, holds: 64}, 5000)
	use, met := s.run(50*time.Millisecond), s.sender.counters
	s.holdsThat("losing little", use > 0.7 && met.Retransmitted > 0 && met.Retransmitted < met.Sent/10, use)
}

// The delay alone would allow a queue of 125.
func TestWindowFallsForMarks(t *testing.T) {
	s := newStream(t, bottleneck{roundTrip: 100 * time.Microsecond, perPacket: 2 * time.Microsecond, holds: 400, marksAt: 50}, 5000)
	s.run(5 * time.Millisecond)
	s.longestQueue = 0
	use := s.run(50 * time.Millisecond)
	s.holdsThat("keeping the queue near the mark", use > 0.9 && s.longestQueue < 70 && s.sender.counters.Retransmitted == 0, use)
}

func TestWindowFollowsARouteThatGrowsLonger(t *testing.T) {
	s := newStream(t, bottleneck{roundTrip: 20 * time.Microsecond, perPacket: 4 * time.Microsecond, holds: 400}, 5000)
	s.run(5 * time.Millisecond)
	s.roundTrip = 2 * time.Millisecond
	s.run(150 * time.Millisecond)
	use := s.run(20 * time.Millisecond)
	s.holdsThat("filling the link again", use > 0.9, use)
}

func TestChosenPathsRaiseTheLeastSizeButNeverPassThePeersBuffer(t *testing.T) {
	w := NewPathWindow(100)
	for _, c := range []struct{ most, paths, want int }{{100, 8, 100}, {1000, 2, 200}, {1000, 8, 300}, {250, 8, 250}} {
		w.Limit(c.most)
		w.Spread(c.paths)
		w.Update(Feedback{Congested: true}, true, 0)
		testenv.Equal(t, fmt.Sprintf("the size for %+v", c), w.Size(), c.want)
	}
}
