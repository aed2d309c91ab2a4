// Package loop repeats work on a QP at no cost of its own. The requests are checked and built once,
// before the clock starts, and each call of Run then repeats them for about a millisecond. Between calls the
// test feeds its figures and its watchdog, and looks for a stop.
//
// A provider may have a loop of its own, as that of NICs has in C. Any other QP, and any wrapper that does not
// pass the provider's on, gets one that posts and polls through the QP's own methods. So a fault sees all work.
package loop

import (
	"context"
	"time"

	"github.com/krpingd/krpingd/verbs"
)

const (
	// Slice is how long a Run goes on while it has work to do.
	Slice = time.Millisecond
	// MaxTimes is the most repetitions that one Run times.
	MaxTimes = 4096
)

// A Config says what to repeat.
type Config struct {
	// CQ is the QP's for sends. Nobody else may wait on it during a Run.
	CQ verbs.CQ
	// Requests are Sends, Writes or Reads, in memory from the device's Alloc.
	Requests []verbs.SendRequest
	// Depth, unless 0, makes a stream: a repetition is the next of the requests, in turn, and so many
	// are in flight. Otherwise it is all of them, and is timed, and the next starts when it has ended.
	// The send queue needs room for them beside its other work.
	Depth int
	// SignalEvery is how many requests of a stream share a completion.
	SignalEvery int
	// Echo, if set, has two timed loops answer each other.
	Echo *Echo
	// Spin keeps a Run from sleeping.
	Spin bool
	// Profiled is how many of the first repetitions count in [Progress.Profile].
	Profiled uint64
	// TimesPosts asks a timed loop for [Progress.Posts], at the cost of one more reading of the clock.
	TimesPosts bool
}

// An Echo has repetitions in which both ends put a number in the first and the last byte of their one Write.
// Each ends when the Write has completed and the peer's has made the watched byte that number.
type Echo struct {
	Watched *byte
	// Last is the number before that of the first repetition.
	Last byte
	// Responds makes this end await the byte before it writes. It times nothing.
	Responds bool
}

// A Loop is for one goroutine.
type Loop interface {
	// Run starts repetitions until there have been limit in all, and updates the result, which it never
	// returns as nil. It returns when any of these is so:
	//
	//   - The CQ has a completion for [Progress.Others], or ctx or the QP has ended.
	//   - A timed loop has none in hand, and has reached the limit or the end of its slice.
	//   - A stream or a responder has moved on, and would have to wait or has reached the end of its slice.
	//   - A stream has just started the last.
	Run(ctx context.Context, limit uint64) (*Progress, error)
	// Close comes before that of the QP.
	Close()
}

// Progress is valid until the next Run.
type Progress struct {
	// These count repetitions. Done is behind Completed only while an echo is due.
	Started, Completed, Done uint64
	// Times are those of the repetitions that the last Run has ended, and Posts the part of each that posting took.
	Times, Posts []time.Duration
	// Others are the completions of other work that it has met. A request of the loop that has failed, or
	// that the end of the QP has flushed, is among them.
	Others  []verbs.Completion
	Profile Profile
}

// A Profile is the time spent in calls.
type Profile struct {
	// Waiting is all the time until a completion, and LastPoll that of the call that found it.
	Posting, Waiting, LastPoll time.Duration
}

// A Provider is a QP that has a loop of its own.
type Provider interface {
	NewLoop(config Config) (Loop, error)
}

// New returns the best loop that a connected QP has. A QP may have one at a time.
func New(qp verbs.QP, config Config) (Loop, error) {
	if own, has := qp.(Provider); has {
		return own.NewLoop(config)
	}
	return NewPortable(qp, config), nil
}

// SignalEvery suggests a [Config.SignalEvery] that keeps a stream's queue nearly full, and its counts fresh.
func SignalEvery(depth, size int) int {
	const parts, mostBytes = 4, 256 << 10
	return max(min(depth/parts, mostBytes/max(size, 1)), 1)
}
