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
	// AnyLength is the [Config.PostList] of a software device that is to get all that there is room for.
	AnyLength = -1
)

// A Config says what to repeat.
type Config struct {
	// CQ is the QP's for sends, and for Receives. Nobody else may wait on it during a Run.
	CQ verbs.CQ
	// Requests are transfers, in memory from the device's Alloc.
	Requests []verbs.SendRequest
	// Depth, unless 0, makes a stream: a repetition is the next of the requests, in turn, and so many
	// are in flight. Otherwise it is all of them, and is timed, and the next starts when it has ended.
	// The send queue needs room for them beside its other work.
	Depth int
	// SignalEvery is how many requests of a stream share a completion.
	SignalEvery int
	// PostList, unless 0, is how many requests of a stream go in one post. Unsignaled requests may then be in flight,
	// with no completion to come for them. Such a stream can therefore end only at a limit that it has not yet reached.
	PostList int
	// Receives, if there are any, are posted in turn: FirstReceives at once, and then one for each that completes.
	// Those that are left count for the QP's next loop. A stream that has them needs no requests.
	Receives      []verbs.RecvRequest
	FirstReceives int
	// SRQ must be set if the QP takes its receives from one. Receives are then posted there.
	SRQ verbs.SRQ
	// Echo, if set, has two timed loops answer each other.
	Echo *Echo
	// Spin keeps a Run from sleeping.
	Spin bool
	// Sleep keeps it from spinning for a completion, on a NIC.
	Sleep bool
	// Shares keeps a stream's Run from waiting at all, so that one goroutine can run several.
	Shares bool
	// Epoch, if set, asks a stream for [Progress.Marks], which count from it.
	Epoch time.Time
	// Hooks, if set, make any loop a portable one.
	Hooks *Hooks
	// Profiled is how many of the first repetitions count in [Progress.Profile].
	Profiled uint64
	// TimesPosts asks a timed loop for [Progress.Posts], at the cost of one more reading of the clock.
	TimesPosts bool
}

// FailureID is the ID that the loop's own work has in [Progress.Others].
func (c *Config) FailureID() uint64 {
	if len(c.Requests) == 0 {
		return 0
	}
	return c.Requests[0].ID
}

// Hooks let a test see each repetition, by its number from 0. An error ends the Run.
type Hooks struct {
	// Starting comes before a repetition is posted.
	Starting func(n uint64)
	// Completed comes once its work has.
	Completed func(n uint64) error
	// Arrived comes once the peer's message has, or its echo. A receive has not yet been posted again.
	Arrived func(n uint64) error
}

// An Echo has repetitions in which both ends put a number in the first and the last byte of their one Write.
// Each ends when the Write has completed and the peer's has made the watched byte that number.
type Echo struct {
	// Without a Watched byte, the request is left as it is, and the peer's completes a receive.
	Watched *byte
	// Last is the number before that of the first repetition.
	Last byte
	// Responds makes this end await the byte before it writes. Its times run from one end to the next.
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
	//   - A stream has just started the last, or has had its first receive.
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
	// Received counts the receives that have completed, and ReceivedBytes their lengths.
	Received, ReceivedBytes uint64
	// Marks are those of the last Run.
	Marks []Mark
	// Others are the completions of other work that it has met. A request of the loop that has failed, or
	// that the end of the QP has flushed, is among them.
	Others  []verbs.Completion
	Profile Profile
}

// A Mark is a moment of a stream. It has one before each post, and after each poll that has found something.
type Mark struct {
	At                 time.Duration
	Started, Completed uint64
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
	if own, has := qp.(Provider); has && config.Hooks == nil {
		return own.NewLoop(config)
	}
	return NewPortable(qp, config)
}

// SignalEvery suggests a [Config.SignalEvery] that keeps a stream's queue nearly full, and its counts fresh.
func SignalEvery(depth, size int) int {
	const parts, mostBytes = 4, 256 << 10
	return max(min(depth/parts, mostBytes/max(size, 1)), 1)
}
