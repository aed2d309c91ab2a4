package krping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// A workState is the work in flight on a connected endpoint. Its arrays are reused, so that a
// ping allocates nothing.
type workState struct {
	// alive ends when waiting for the peer must: on a timeout, or after a stop.
	alive context.Context
	// idle also ends as soon as the test is stopped. It serves while betweenPings.
	idle         context.Context
	betweenPings bool
	watchdog     *timeout.Watchdog

	requests [pingDepth]verbs.SendRequest
	lists    [pingDepth][1]verbs.SGE
	queued   int
	// outstanding counts the signalled work that has not completed.
	outstanding int

	receive     [1]verbs.RecvRequest
	receiveList [1]verbs.SGE
	// The peer's latest message, and the key that it invalidated.
	hasMessage  bool
	message     [messageSize]byte
	invalidated verbs.Key
	// sentGoodbye says that this end's goodbye is being sent. parting says that the peer's has come, with
	// the number of its iterations.
	sentGoodbye, gotGoodbye bool
	peerCount               uint64

	idleYields  int
	completions [2 * pingDepth]verbs.Completion
	// sawFlush says that the test ended on a flush, which the trace shows after the
	// disconnect that caused it.
	sawFlush bool
}

// stopGrace lets a stopped end leave between pings, so that its peer sees an orderly end. With the
// close that follows, it stays within a second.
const stopGrace = 900 * time.Millisecond

// errUnanswered keeps a stopped test from passing, since its peer may have hung long before.
var errUnanswered = errors.New("the peer did not finish the ping in hand")

// runConnected runs talk on a connected endpoint, and then disconnects. After a stop, talk has
// stopGrace to finish the ping in hand.
func (e *endpoint) runConnected(talk func() error) error {
	alive, giveUp := context.WithCancelCause(context.WithoutCancel(e.stop))
	defer giveUp(nil)
	e.alive, e.watchdog = alive, timeout.NewWatchdog(e.config.timeout, func() { giveUp(e.errTimeout()) })
	defer e.watchdog.Stop()
	idle, stopIdling := context.WithCancelCause(alive)
	e.idle = idle
	defer context.AfterFunc(e.stop, func() {
		stopIdling(context.Cause(e.stop))
		select {
		case <-time.After(stopGrace):
			giveUp(fmt.Errorf("%w, and %w", context.Cause(e.stop), errUnanswered))
		case <-alive.Done():
		}
	})()

	e.startClock()
	err := talk()
	e.stopClock()
	e.qp.Disconnect()
	e.traceEvent(disconnected, e.request)
	e.trace("krping: DISCONNECT EVENT...")
	if e.sawFlush {
		e.trace("cq flushed")
	}
	n, _ := e.cq.Poll(e.completions[:]) // only the trace cares for what is left
	for i := range n {
		e.traceCompletion(&e.completions[i])
	}
	return err
}

func (r *run) errTimeout() error {
	return errno.Errorf(unix.ETIMEDOUT, "no answer from the peer in %v (timeout= sets this)", r.config.timeout)
}

// queue adds work to the next post.
func (e *endpoint) queue(request verbs.SendRequest, local verbs.SGE) {
	request.ID = uint64(len(local.Bytes))<<8 | uint64(request.Op) // a completion need have neither
	if local.Bytes != nil {
		e.lists[e.queued][0] = local
		request.Local = e.lists[e.queued][:]
	}
	if request.Flags&verbs.Unsignaled == 0 {
		e.outstanding++
	}
	e.requests[e.queued] = request
	e.queued++
}

func (e *endpoint) post() error {
	if e.hasMessage && !e.sentGoodbye {
		return errOutOfTurn
	}
	e.watchdog.Arm()
	defer e.add(&e.posting, e.now())
	_, err := e.qp.PostSend(e.requests[:e.queued])
	e.queued = 0
	return e.postError(err)
}

var errOutOfTurn = errno.New(unix.EPROTO, "the peer sent a message out of turn")

func (e *endpoint) postReceive() error {
	e.receiveList[0] = e.inbox
	e.receive[0] = verbs.RecvRequest{ID: uint64(verbs.OpRecv), Local: e.receiveList[:]}
	_, err := e.qp.PostRecv(e.receive[:])
	return e.postError(err)
}

func (e *endpoint) postError(err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(e.qp.Err(), errno.Errorf(unix.EPROTO, "cannot post work: %w", err))
}

// awaitWork waits until the posted work has completed.
func (e *endpoint) awaitWork() error {
	for e.outstanding > 0 {
		if err := e.collect(); err != nil {
			return err
		}
	}
	return nil
}

// awaitMessage also waits for the peer's next message, and leaves it in e.message.
func (e *endpoint) awaitMessage() error {
	for e.outstanding > 0 || !e.hasMessage {
		if err := e.collect(); err != nil {
			return err
		}
	}
	e.hasMessage = false
	return nil
}

// collect handles one completion. Taking no more leaves the flush that follows the peer's last
// message for the step that it really ends.
func (e *endpoint) collect() error {
	if _, err := e.nextCompletions(e.completions[:1]); err != nil {
		return err
	}
	c := &e.completions[0]
	if c.Status != verbs.Success {
		return e.completionError(c)
	}
	if c.Op != verbs.OpRecv {
		e.outstanding--
		e.count(c, int(c.ID>>8))
		return nil
	}
	return e.takeMessage(c)
}

func (e *endpoint) takeMessage(c *verbs.Completion) error {
	if count, ok := decodeGoodbye(e.inbox.Bytes[:c.Length]); ok && e.peerIsKrpingd && (e.config.role == Server || e.config.duplex) {
		e.gotGoodbye, e.peerCount = true, count
	}
	e.count(c, c.Length)
	switch {
	case c.Length != messageSize:
		return errno.Errorf(unix.EPROTO, "Received bogus data, size %d: every message of a ping has %d bytes", c.Length, messageSize)
	case e.hasMessage:
		return errOutOfTurn
	}
	e.hasMessage, e.invalidated = true, c.Invalidated
	copy(e.message[:], e.inbox.Bytes)
	return e.postReceive()
}

// count leaves out the goodbye, so that the counters and the trace stay the module's.
func (e *endpoint) count(c *verbs.Completion, length int) {
	if isGoodbye := c.Op == verbs.OpRecv && e.gotGoodbye || c.Op == verbs.OpSend && e.sentGoodbye; !isGoodbye {
		e.traceCompletion(c)
		e.update(func(s *Status) { s.Counters.add(c.Op, length) })
	}
}

// nextCompletions waits for at least one.
func (e *endpoint) nextCompletions(out []verbs.Completion) (int, error) {
	ctx, start := e.alive, e.now()
	if e.betweenPings {
		ctx = e.idle
	}
	defer e.add(&e.waiting, start)
	if !e.config.poll {
		defer e.add(&e.lastPoll, start)
		return e.cq.Wait(ctx, out)
	}
	for spins := 1; ; spins++ {
		start := e.now()
		if n, err := e.cq.Poll(out); n > 0 || err != nil {
			e.add(&e.lastPoll, start)
			return n, err
		}
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}
		if spins >= 256<<e.idleYields {
			e.yield()
			spins = 0
		}
	}
}

// yield is for another end that is a goroutine, and needs this core. It also wakes a thread, which
// disturbs the measurement, so it is done less often while nobody takes the offer.
func (e *endpoint) yield() {
	start := time.Now()
	runtime.Gosched()
	if time.Since(start) < 50*time.Microsecond {
		e.idleYields = min(e.idleYields+1, 4)
	} else {
		e.idleYields = 0
	}
}

// completionError returns why the connection ended. The completion may be a mere flush, so the QP
// has the cause.
func (e *endpoint) completionError(c *verbs.Completion) error {
	e.sawFlush = c.Status == verbs.Flushed
	cause := cmp.Or(e.qp.Err(), errno.New(unix.EPROTO, "the QP gives no cause"))
	switch {
	case c.Status == verbs.Flushed:
		return cause
	case c.Status == verbs.RemoteInvalidRequest && verbs.Opcode(c.ID) == verbs.OpRecv && e.slot.key == 0:
		cause = fmt.Errorf("%w; a server with server_inv needs a client with mem_mode=fastreg or mw", cause)
	}
	if errors.Is(cause, unix.ECONNRESET) { // the peer left because of this failure
		cause = errno.Wrap(unix.EPROTO, cause)
	}
	return fmt.Errorf("the %v completed with status %d, %v: %w", verbs.Opcode(c.ID), c.Status, c.Status, cause)
}

// during says where in the protocol err happened.
func (e *endpoint) during(n uint64, step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %d, %s: %w", e.config.unit(), n, step, err)
}

// peerEnded reports whether err is the peer's closing or terminating the connection.
func peerEnded(err error) bool { return errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPROTO) }
