package loop

import (
	"slices"
	"sync"
	"time"
)

const (
	// leastWindow is what a test may post before anything has arrived, in bytes. A link of 1 Mb/s carries it in two seconds.
	leastWindow = 256 << 10
	// firstBurst raises that amount to what a NIC's port carries in this time, so that a NIC fills its queues at once.
	firstBurst = time.Millisecond
	// messageCost allows for the headers of a message, which are most of what a small message costs the link.
	messageCost = 128
	// A window is what the link carries in its horizon. The horizon is four times the wait for the first arrival,
	// within these bounds, so that a long round trip does not limit the rate.
	leastHorizon, mostHorizon = 250 * time.Millisecond, time.Second
)

// A Window limits the data that the streams of one test have posted and that has not yet reached the peer.
// Deep queues on many QPs can hold minutes of traffic for a slow link, and a test cannot end until they drain.
// The window follows the rate of arrival, so the backlog always drains within about a second.
// On a fast link the window is far larger than the queues, and has no effect.
//
// Each stream gets an equal share. If the window is smaller than one message for each stream, the streams take turns.
type Window struct {
	mu sync.Mutex
	// These are in bytes.
	least, size, arrived uint64
	horizon              time.Duration
	// The rate is measured since older. newer takes its place after one horizon.
	older, newer arrivals

	streams int
	// turnsOut counts the streams that have a turn, and waiting has the others in order.
	turnsOut uint64
	waiting  []*Share
}

// arrivals is how many bytes had arrived at a moment.
type arrivals struct {
	at    time.Time
	bytes uint64
}

// NewWindow takes the rate of the port in Gb/s, or 0 if that is not known.
func NewWindow(gbps float64) *Window {
	least := max(leastWindow, uint64(gbps*1e9/8*firstBurst.Seconds()))
	return &Window{least: least, size: least}
}

// A Share is one stream's part of a Window. It counts in messages, and is for one goroutine.
type Share struct {
	window *Window
	// cost is that of one message, in bytes.
	cost                    uint64
	limit, halfway, arrived uint64
	turn                    chan struct{}

	// These are guarded by the window's lock.
	hasTurn, isWaiting, hasLeft bool
}

// Join adds a stream of messages of one size. The caller must call [Share.Leave].
func (w *Window) Join(size int) *Share {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.streams++
	return &Share{window: w, cost: uint64(size) + messageCost, turn: make(chan struct{}, 1)}
}

// Halfway is the count at which half of the share has been posted. From there on, Limit needs a fresh count of arrivals.
func (s *Share) Halfway() uint64 { return s.halfway }

// Turn has a value when a stream that was given nothing should call Limit again.
func (s *Share) Turn() <-chan struct{} { return s.turn }

// Limit returns how many messages the stream may have posted in all, given how many it has posted and how many have arrived.
// The result never falls. If the result is no more than arrived, the stream must wait for its turn.
func (s *Share) Limit(posted, arrived uint64) uint64 {
	if posted < s.halfway {
		return s.limit
	}
	return s.limitAt(arrived, time.Now())
}

func (s *Share) limitAt(arrived uint64, now time.Time) uint64 {
	w := s.window
	w.mu.Lock()
	defer w.mu.Unlock()
	w.note((arrived-s.arrived)*s.cost, now)
	s.arrived = arrived
	isIdle := arrived >= s.limit
	if isIdle && !s.isWaiting {
		s.endTurn()
	}
	share := w.size / s.cost / uint64(w.streams)
	if share == 0 && isIdle && !s.isWaiting {
		s.isWaiting, w.waiting = true, append(w.waiting, s)
	}
	w.giveTurns(s.cost)
	if s.isWaiting && s.hasTurn {
		s.isWaiting, share = false, max(share, 1)
	}
	if arrived+share > s.limit {
		s.limit, s.halfway = arrived+share, arrived+(share+1)/2
	}
	return s.limit
}

// Leave gives the share to the other streams. It may be called again.
func (s *Share) Leave() {
	w := s.window
	w.mu.Lock()
	defer w.mu.Unlock()
	if s.hasLeft {
		return
	}
	if s.isWaiting && !s.hasTurn {
		w.waiting = slices.DeleteFunc(w.waiting, func(other *Share) bool { return other == s })
	}
	s.hasLeft = true
	w.streams--
	s.endTurn()
	w.giveTurns(s.cost)
}

func (s *Share) endTurn() {
	if s.hasTurn {
		s.hasTurn = false
		s.window.turnsOut--
	}
}

// giveTurns wakes as many waiting streams as the window has room for. One stream always has a turn.
func (w *Window) giveTurns(cost uint64) {
	for len(w.waiting) > 0 && w.turnsOut < max(w.size/cost, 1) {
		next := w.waiting[0]
		w.waiting, next.hasTurn = w.waiting[1:], true
		w.turnsOut++
		select {
		case next.turn <- struct{}{}:
		default:
		}
	}
}

// note sizes the window anew when more bytes have arrived. The first call starts the clock.
func (w *Window) note(bytes uint64, now time.Time) {
	if w.older.at.IsZero() {
		w.older.at, w.newer.at = now, now
	}
	if bytes == 0 {
		return
	}
	if w.horizon == 0 {
		w.horizon = min(max(4*now.Sub(w.older.at), leastHorizon), mostHorizon)
	}
	w.arrived += bytes
	if now.Sub(w.newer.at) >= w.horizon {
		w.older, w.newer = w.newer, arrivals{now, w.arrived}
	}
	// Within the first horizon the window grows only by what has arrived, since a link may pass a short burst far above its rate.
	recent := float64(w.arrived-w.older.bytes) * min(float64(w.horizon)/float64(now.Sub(w.older.at)+1), 1)
	w.size = w.least + uint64(recent)
}
