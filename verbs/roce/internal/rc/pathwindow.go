package rc

import (
	"cmp"
	"math"
	"time"
)

const (
	// allowedDelay is how long the packets of a window may queue on their way, or half of the round trip if that
	// is more. A window that grew until a loss would fill some queue, and so lose packets on every clean link.
	allowedDelay = 250 * time.Microsecond
	// lateRounds is how many in a row must show more delay for the window to shrink. A busy CPU makes single ones late.
	lateRounds = 3
	// longerRouteRounds is how many must, at the least size, for the delay to be the route's and no queue of this end's.
	longerRouteRounds = 16
	// cautiousGrowth is the most that a round trip adds beyond the size that a loss or a CNP has left.
	cautiousGrowth = 1.0 / 64
)

// Feedback is what a connection has learnt of its path.
type Feedback struct {
	// RoundTrip is that of one packet, or 0.
	RoundTrip time.Duration
	// Congested tells of a loss or a CNP.
	Congested bool
}

// A PathWindow sizes what all the connections to one peer may have in flight, as a cost. It follows the delay,
// and changes once in a round trip.
type PathWindow struct {
	size, least, most int
	// paths is how many paths the connections are known to take.
	paths int
	// threshold is where quick growth ends.
	threshold int
	// base is the round trip with no queue, and latest that of the last change.
	base, latest time.Duration
	// A round lasts until roundEnds, and shortest is the least of its round trips, or 0.
	roundEnds, shortest time.Duration
	wasFull             bool
	// The last so many rounds have been late, and shortestLate is the least of those at the least size.
	late         int
	shortestLate time.Duration
	nextFall     time.Duration
}

// NewPathWindow returns one that keeps its size until [PathWindow.Limit] allows more.
func NewPathWindow(size int) PathWindow {
	return PathWindow{size: size, least: size, most: size, paths: 1, threshold: math.MaxInt}
}

// Size is the present one.
func (w *PathWindow) Size() int { return w.size }

// Limit sets the greatest size.
func (w *PathWindow) Limit(most int) {
	w.most = most
	w.resize(w.size)
}

// Spread says how many paths the connections have chosen. With only the least size of one path, a queue on any
// of them would leave the others idle.
func (w *PathWindow) Spread(paths int) {
	const mostCounted = 3 // More would fill the queue of a slow switch port.
	w.paths = min(max(paths, 1), mostCounted)
	w.resize(w.size)
}

func (w *PathWindow) floor() int { return w.paths * w.least }

func (w *PathWindow) resize(size int) { w.size = min(max(size, w.floor()), w.most) }

// Update takes what a connection has learnt, and whether the window has held it back.
func (w *PathWindow) Update(f Feedback, isFull bool, now time.Duration) {
	w.wasFull = w.wasFull || isFull
	if f.Congested && now >= w.nextFall {
		w.resize(w.size / 2)
		w.threshold, w.nextFall = w.size, now+w.latest
	}
	if f.RoundTrip == 0 {
		return
	}
	w.shortest = shorter(w.shortest, f.RoundTrip)
	if now >= w.roundEnds {
		w.endRound(now)
	}
}

func (w *PathWindow) endRound(now time.Duration) {
	w.latest, w.shortest, w.roundEnds = w.shortest, 0, now+w.shortest
	w.base = shorter(w.base, w.latest)
	if !w.wasFull {
		return // it says nothing of a larger window
	}
	w.wasFull = false
	ratio := float64(w.base+max(allowedDelay, w.base/2)) / float64(w.latest)
	if ratio >= 1 {
		w.late, w.shortestLate = 0, 0
	} else if w.noteLate() < lateRounds {
		return
	}
	// Only half of the way, since the round trip is that of the size before the last change.
	wanted := int(float64(w.size) * (1 + min(max(ratio, 0.5), 2)) / 2)
	w.resize(min(wanted, max(w.threshold, w.size+int(float64(w.size)*cautiousGrowth))))
	w.threshold = max(w.threshold, w.size)
}

// noteLate returns how many rounds in a row have been late.
func (w *PathWindow) noteLate() int {
	w.late++
	if w.size > w.floor() {
		w.late = min(w.late, lateRounds)
		return w.late
	}
	w.shortestLate = shorter(w.shortestLate, w.latest)
	if w.late >= longerRouteRounds {
		w.base, w.late, w.shortestLate = w.shortestLate, 0, 0
	}
	return w.late
}

// shorter takes 0 for a round trip that has not been measured.
func shorter(known, measured time.Duration) time.Duration {
	return min(cmp.Or(known, measured), measured)
}
