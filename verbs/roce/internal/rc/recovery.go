package rc

import (
	"math"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const (
	// longestTimeout ends the doubling. It is Linux's default.
	longestTimeout = 2147 * time.Millisecond
	// keepaliveAfter is how long a peer may be silent before an empty Write asks whether it is there.
	keepaliveAfter = 10 * time.Second
	never          = time.Duration(math.MaxInt64)
	// growEvery is how many packets must arrive for the congestion window to grow by one.
	growEvery = 8
	// For lossyFor after a gap, a wait of four round trips, and of leastEarlyWait, comes before the first timeout. A gap draws
	// only one NAK, and the full queue that made it often drops the repeat too. A clean link has no such wait, which a busy peer would outlast.
	lossyFor, leastEarlyWait = time.Second, 2 * time.Millisecond
)

// recovery is how a requester finds losses, and slows down for them.
type recovery struct {
	// deadline is the end of a pause, or else of the wait for what is in flight.
	deadline time.Duration
	paused   bool
	// timeouts counts those since the peer last showed that it has unacked, and rewound any rewinds.
	timeouts int
	rewound  bool
	// isEarly says that the deadline is that of an early wait, of which there is one until the peer answers.
	isEarly, wasEarly bool
	lossyUntil        time.Duration

	congestionWindow, arrived int
	// calmAfter is how many packets must arrive before a CNP can be about the new window.
	calmAfter int

	// One packet at a time is timed: the one before timedEnd, which went at timedAt.
	isTiming           bool
	timedEnd           wire.PSN
	timedAt, roundTrip time.Duration
	feedback           Feedback

	lastHeard time.Duration
	keepalive soft.Work
}

// HasFeedback reports whether TakeFeedback has anything to return.
func (c *Conn) HasFeedback() bool { return c.feedback != Feedback{} }

// TakeFeedback returns what is new since the last call.
func (c *Conn) TakeFeedback() (f Feedback) {
	f, c.feedback = c.feedback, Feedback{}
	return f
}

// startWait sets the deadline for what is in flight.
func (c *Conn) startWait(now time.Duration) {
	wait, early := max(c.AckTimeout, min(c.AckTimeout<<min(c.timeouts, 16), longestTimeout)), max(4*c.roundTrip, leastEarlyWait)
	c.isEarly = now < c.lossyUntil && c.roundTrip > 0 && !c.wasEarly && c.timeouts == 0 && early < wait
	if c.isEarly {
		wait = early
	}
	c.deadline = now + wait
}

// Deadline is when to call Expire.
func (c *Conn) Deadline() time.Duration {
	switch {
	case c.paused || c.next != c.unacked:
		return c.deadline
	case c.transfers.Len() > 0, c.NoKeepalive: // the transfers wait for an allowance
		return never
	}
	return c.lastHeard + keepaliveAfter
}

// Expire does what is due, if anything. A call of Transmit must follow.
func (c *Conn) Expire(now time.Duration) {
	switch {
	case c.err != nil || now < c.Deadline():
	case c.paused:
		c.paused = false
	case c.transfers.Len() == 0:
		c.keepalive.Op = verbs.OpWrite
		c.assign(&c.keepalive)
	case c.isEarly:
		c.counters.Timeouts++
		c.wasEarly = true
		c.rewind()
	case c.timeouts == c.Retries:
		c.counters.Timeouts++
		c.transfers.At(0).work.Status = verbs.RetriesExceeded
		c.fail(errno.Errorf(unix.ETIMEDOUT, "the peer has not acknowledged a packet that was sent %d times: it is gone, or the path drops it", c.Retries+1))
	default:
		c.counters.Timeouts++
		c.timeouts++
		c.rewind()
		c.feedback.Congested = c.feedback.Congested || c.timeouts == 1 // the probes of a dead connection slow no other
	}
}

// rewind goes back to the oldest packet that has no answer.
func (c *Conn) rewind() {
	c.slowDown()
	c.next, c.current, c.inFlight, c.rewound = c.unacked, 0, 0, true
	c.isTiming = false // the answer could be to either try
}

// noteLoss rewinds once, since all that was in flight behind the lost packet tells of it too.
func (c *Conn) noteLoss() {
	if !c.rewound {
		c.rewind()
		c.feedback.Congested, c.lossyUntil = true, c.lastHeard+lossyFor
	}
}

func (c *Conn) slowDown() {
	c.calmAfter = c.next.Sub(c.unacked)
	c.congestionWindow = max(min(c.congestionWindow, c.calmAfter)/2, minInFlight)
}

func (c *Conn) slowDownOnce() {
	if c.calmAfter == 0 && c.next != c.unacked {
		c.slowDown()
		c.feedback.Congested = true
	}
}

func (c *Conn) noteProgress(packets int, now time.Duration) {
	c.timeouts, c.rewound, c.paused, c.wasEarly = 0, false, false, false
	c.calmAfter, c.arrived = max(c.calmAfter-packets, 0), c.arrived+packets
	c.congestionWindow = min(c.congestionWindow+c.arrived/growEvery, maxInFlight)
	c.arrived %= growEvery
	if c.isTiming && c.unacked.Sub(c.timedEnd) >= 0 {
		c.isTiming, c.roundTrip = false, now-c.timedAt
		c.feedback.RoundTrip = c.roundTrip
	}
	if c.next != c.unacked { // Otherwise the next request starts the wait.
		c.startWait(now)
	}
}
