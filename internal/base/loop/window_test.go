package loop

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A link carries one message at a time, in the order of posting, and reports each arrival a round trip later.
type link struct {
	streams, size int
	bytesPerSec   float64
	roundTrip     time.Duration
}

// run posts all that the window allows for a time. It returns how long the backlog took to drain, and each stream's count.
func (l link) run(length time.Duration) (drain time.Duration, counts []uint64) {
	type message struct {
		stream  int
		arrives time.Duration
	}
	window, start := NewWindow(0), time.Unix(1, 0)
	shares, posted := make([]*Share, l.streams), make([]uint64, l.streams)
	for i := range shares {
		shares[i] = window.Join(l.size)
	}
	counts = make([]uint64, l.streams)
	var now, busyUntil time.Duration
	var queue []message
	post := func(i int) {
		for limit := shares[i].limitAt(counts[i], start.Add(now)); posted[i] < limit; posted[i]++ {
			busyUntil = max(busyUntil, now) + time.Duration(float64(l.size+messageCost)/l.bytesPerSec*1e9)
			queue = append(queue, message{i, busyUntil + l.roundTrip})
		}
	}
	for i := range shares {
		post(i)
	}
	for ; len(queue) > 0; queue = queue[1:] {
		now = queue[0].arrives
		counts[queue[0].stream]++
		if now >= length {
			continue
		}
		post(queue[0].stream)
		for i, share := range shares {
			if len(share.turn) > 0 {
				<-share.turn
				post(i)
			}
		}
	}
	return now - length, counts
}

func TestAWindowFillsTheLinkAndDrainsSoon(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l := link{
			streams: rapid.IntRange(1, 64).Draw(t, "streams"), size: 1 << rapid.IntRange(14, 23).Draw(t, "size"),
			bytesPerSec: float64(rapid.IntRange(10, 100).Draw(t, "Mb/s")) * 1e6 / 8,
			roundTrip:   time.Duration(rapid.IntRange(0, 50).Draw(t, "round trip")) * time.Millisecond,
		}
		const length = 20 * time.Second
		drain, counts := l.run(length)
		oneMessage := time.Duration(float64(l.size) / l.bytesPerSec * 1e9)
		if drain < 0 || drain > 2*time.Second+oneMessage {
			t.Fatalf("the backlog drained in %v", drain)
		}
		total, idle := 0, 0
		for _, count := range counts {
			total += int(count)
			if count == 0 {
				idle++
			}
		}
		if use := float64(total*l.size) / (l.bytesPerSec * (length + drain).Seconds()); use < 0.85 {
			t.Fatalf("%.2f of the link was used", use)
		}
		if idle > max(l.streams-total, 0) {
			t.Fatalf("%d streams had no turn, though %d messages were sent", idle, total)
		}
	})
}

func TestAStreamThatLeavesPassesItsTurnOn(t *testing.T) {
	window := NewWindow(0)
	first, second := window.Join(8<<20), window.Join(8<<20)
	testenv.Equal(t, "the limits", [2]uint64{first.Limit(0, 0), second.Limit(0, 0)}, [2]uint64{1, 0})
	first.Leave()
	<-second.Turn()
	testenv.Equal(t, "the second limit", second.Limit(0, 0), 1)
}

func TestANICStartsWithFullQueues(t *testing.T) {
	testenv.Equal(t, "128 messages of 64 KiB at 100 Gb/s", NewWindow(100).Join(64<<10).Limit(0, 0) >= 128, true)
}
