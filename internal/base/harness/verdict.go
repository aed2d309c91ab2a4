package harness

// A test passes only on evidence that is fresh at its end. At a stop:
//
//	an endless test has done an iteration, and its peer says goodbye or answers in time   passed
//	the peer's failure or disconnect has already arrived                                  as with no stop
//	the peer does not answer, or the test had more to do                                  stopped
//	a standing server                    failed if a client failed, else stopped if one was, else passed
//
// A verdict travels as an error: nil for passed, and one that matches the cause of the stop for stopped.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
)

const (
	// grace is how long a peer has to answer after a stop. It leaves the rest of a second for closing.
	grace = 900 * time.Millisecond
	// transit is how long a disconnect that has reached this host may take to show in its QP.
	transit = 50 * time.Millisecond
)

var (
	// ErrAnswered is what a test returns when it ends for a stop, and its peer has answered something that
	// the test sent after it saw that stop.
	// [Stop.Verdict] replaces it.
	ErrAnswered = errors.New("the test was stopped")

	errUnanswered = errors.New("the peer did not answer within a second")
	errCutShort   = errors.New("cut short")
)

// A Peer is what a [Stop] needs to know of the other end. Its functions are called at the stop, on
// another goroutine than the test's.
type Peer struct {
	// Gone reports whether its failure or disconnect has arrived.
	Gone func() bool
	// Ask is called if it has not, and may ask the peer to answer. It is nil for a test that no
	// answer can make pass, whose waits then end without the grace.
	Ask func()
	// SaysGoodbye is set if it always does when it ends well. Its bare disconnect is then a failure,
	// however late it comes.
	SaysGoodbye bool
}

// A Stop is the context for the waits of a test that has a peer. It outlasts a request to stop for
// as long as the verdict may need: while the peer answers, or while the test reads what a peer that
// has gone left behind.
type Stop struct {
	context.Context
	cancel    context.CancelCauseFunc
	requested context.Context
	peer      Peer

	// late ends the waits when the grace is over.
	late *time.Timer
	// wait ends the goroutine that the request starts, which sets foundPeer.
	wait      func()
	foundPeer bool
}

// NewStop returns a Stop for a test that is asked to stop when requested ends. The caller must call
// Close before it frees what the peer's functions use.
func NewStop(requested context.Context, peer Peer) *Stop {
	s := &Stop{requested: requested, peer: peer}
	s.Context, s.cancel = context.WithCancelCause(context.WithoutCancel(requested))
	s.late = time.AfterFunc(math.MaxInt64, func() { s.cancel(fmt.Errorf("%w, and %w", context.Cause(requested), errUnanswered)) })
	handled := make(chan struct{})
	detach := context.AfterFunc(requested, func() {
		defer close(handled)
		s.cancel(errno.Catch(s.handleRequest))
	})
	s.wait = sync.OnceFunc(func() {
		if !detach() {
			<-handled
		}
	})
	return s
}

// handleRequest returns when the test's waits are to end, with the cause.
func (s *Stop) handleRequest() error {
	cause := context.Cause(s.requested)
	s.Renew()
	if s.peer.Ask != nil && !s.peer.Gone() {
		s.peer.Ask()
	}
	s.foundPeer = s.peerStays()
	if s.foundPeer && s.peer.Ask == nil {
		_ = timeout.Sleep(s, transit) // so that a peer that was stopped at the same time finds this end too
		return cause
	}
	<-s.Done()
	return cause
}

// peerStays reports whether the peer is still there once all that had arrived has shown.
func (s *Stop) peerStays() bool {
	const looks = 5 // of which a process that loses its core loses only one
	for range looks {
		if s.peer.Gone() || timeout.Sleep(s, transit/looks) != nil {
			return false
		}
	}
	return !s.peer.Gone()
}

// Requested reports whether the test should end at its next chance. That is not so once the peer has
// gone, since the test must then find out how.
func (s *Stop) Requested() bool { return s.requested.Err() != nil && !s.peer.Gone() }

// Renew starts the grace again. A test that was in mid-iteration at the stop calls it before the one
// more that it needs, since the answer to the first may have lain unread for any time.
func (s *Stop) Renew() { s.late.Reset(grace) }

// AwaitRequest reports whether the test is asked to stop, by now or as good as at once. It is for a
// test whose peer has been stopped, since one command may have signalled both.
func (s *Stop) AwaitRequest() bool {
	return timeout.Sleep(s.requested, transit) != nil || s.requested.Err() != nil
}

// Close ends the waits. It may be called again.
func (s *Stop) Close() {
	s.cancel(nil)
	s.wait()
	s.late.Stop()
}

// Verdict closes s, and returns the result of a test that has ended with err. satisfied says that it
// has done an iteration, and all that its command asked for.
func (s *Stop) Verdict(err error, satisfied bool) error {
	s.Close()
	cause := context.Cause(s.requested)
	switch {
	case errors.Is(err, ErrAnswered) && satisfied:
		return nil
	case errors.Is(err, ErrAnswered):
		return cause
	case s.foundPeer && !s.peer.SaysGoodbye && errno.Of(err) == unix.ECONNRESET:
		return cause // it left after the stop, as when both ends are stopped at once
	}
	return err
}

// A Verdict is how a test has ended.
type Verdict uint8

// The verdicts.
const (
	Passed Verdict = iota + 1
	Stopped
	Failed
)

// Judge returns the verdict for a test's result, and the error that goes with it. stop is the cause
// with which it was asked to stop, if it was. failedBefore says that the result tells of an earlier
// failure, as that of a standing server may.
func Judge(result, stop error, failedBefore bool) (Verdict, error) {
	switch {
	case result != nil && failedBefore:
		return Failed, result
	case errors.Is(stop, unix.ESHUTDOWN) && (result == nil || errno.Of(result) == unix.ECONNRESET):
		return Stopped, stop // nobody asked for this stop, so it is no pass, and a peer that it ended is no failure
	case result == nil:
		return Passed, nil
	case stop != nil && errors.Is(result, stop), errors.Is(result, errCutShort):
		return Stopped, result
	}
	return Failed, result
}
