package krping

// How a test ends:
//
//  1. The client finishes an iteration, and finds that it has done enough, that its server has asked it
//     to stop, or that it was stopped before the iteration began.
//  2. To a krpingd server it says goodbye.
//  3. A server that has worked on its own (duplex, op=send), or has not yet been heard (fr), answers with its own.
//     An fr client waits for that only if it was stopped.
//  4. The client disconnects.
//
// A stopped server goes on until then. Only if its client cannot be asked does it leave first, once
// that client has finished an iteration.

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// An ending decides when a test ends before its count, and what its end means.
type ending struct {
	config   *config
	messages *mailbox
	meter    *stats.Part
	// requested ends when the user wants the test to.
	requested context.Context
	stop      *harness.Stop
	// lastRound is set for a client whose server looks at its messages only in an iteration, and does one.
	lastRound func() error
}

// watch is called once the test has a peer. The caller must close the result.
func (e *ending) watch(requested context.Context) *harness.Stop {
	qp := e.messages.work.qp
	e.requested = requested
	e.stop = harness.NewStop(requested, harness.Peer{
		Gone:        func() bool { return qp.Err() != nil },
		Ask:         e.messages.askToStop,
		SaysGoodbye: e.config.role == Server && e.messages.peerIsKrpingd(),
	})
	return e.stop
}

func (e *ending) verdict(result error, iterations uint64) error {
	return e.stop.Verdict(result, e.config.satisfiedBy(iterations) && e.messages.peerGoodbye.kind != stoppedEarly)
}

// isRequested reports whether this end is stopped, and must end the test by itself. To pass, it must
// then hear an answer to something that it sends from now on.
func (e *ending) isRequested() bool { return e.stop.Requested() && !e.messages.canAskToStop() }

// isDuplex reports whether both ends write, and tell each other how much.
func (e *ending) isDuplex() bool {
	return e.config.kind() == Bandwidth && e.config.duplex && e.messages.peerIsKrpingd()
}

// needsAnswer reports whether the client's result depends on step 3.
func (e *ending) needsAnswer() bool { return e.isDuplex() || e.config.op == verbs.OpSend }

// answersGoodbye reports whether the test has that step.
func (e *ending) answersGoodbye() bool {
	return e.needsAnswer() || e.config.kind() == FastRegLoop && e.messages.peer == krpingdPeer
}

// finish ends a client that has done all that it was to do.
func (e *ending) finish(iterations uint64) error {
	if e.messages.warming {
		return e.finishWarmup(iterations)
	}
	return e.sayGoodbye(notice{kind: goodbye, iterations: iterations}, e.needsAnswer())
}

// finishEarly ends a client because of a stop at either end.
func (e *ending) finishEarly(iterations uint64) error {
	n := notice{kind: goodbye, iterations: iterations}
	if e.messages.askedToStop && e.config.isEndless() {
		n.kind = stoppedEndless
	} else if e.messages.askedToStop {
		n.kind = stoppedEarly
	}
	switch err := e.sayGoodbye(n, e.answersGoodbye()); {
	case err != nil:
		return err
	case !e.stop.AwaitRequest():
		return errno.Errorf(unix.ECONNRESET, "%s %d, before it began: the server was stopped", e.config.unit(), iterations)
	}
	return harness.ErrAnswered
}

// sayGoodbye can fail only if it needs an answer.
func (e *ending) sayGoodbye(n notice, needsAnswer bool) error {
	m := e.messages
	if !e.isDuplex() { // or else the server's Writes are part of the time
		e.meter.StopClock()
	}
	if m.peerIsKrpingd() {
		m.sendGoodbye(n)
	}
	if !needsAnswer {
		return nil
	}
	return e.awaitAnswer()
}

func (e *ending) awaitAnswer() error {
	m := e.messages
	m.work.watch.Arm()
	if m.work.receivesEnded && !m.gotGoodbye() {
		return harness.During("waiting for the server to finish", m.work.qp.Err())
	}
	return harness.During("waiting for the server to finish", m.awaitGoodbye())
}

// afterGoodbye ends a server that has had its client's goodbye. iterations is the client's, and own
// those that the server has started by itself.
func (e *ending) afterGoodbye(iterations, own uint64) error {
	m := e.messages
	if m.peerGoodbye.kind == warmedUp {
		return e.answerWarmup()
	}
	e.meter.StopClock()
	if e.answersGoodbye() {
		m.sendGoodbye(notice{kind: goodbye, iterations: own})
	}
	if err := m.work.qp.Err(); e.needsAnswer() && m.goodbyeFailure != nil && err != nil && !errors.Is(err, verbs.ErrPeerDisconnected) {
		return harness.During("answering the client's goodbye", err)
	}
	if err := e.awaitClose(); err != nil {
		return err
	}
	if m.peerGoodbye.kind != goodbye {
		return harness.ErrAnswered
	}
	return e.clientLeft(iterations)
}

// awaitClose lets the client close first, as the module does.
func (e *ending) awaitClose() error {
	m := e.messages
	if m.work.receivesEnded {
		return nil
	}
	m.work.watch.Arm()
	if err := m.awaitMessage(); errors.Is(err, unix.ETIMEDOUT) {
		return fmt.Errorf("the client finished, but the disconnect event never came: %w", err)
	}
	return nil
}

// clientLeft judges a client that has ended between iterations.
func (e *ending) clientLeft(iterations uint64) error {
	unit := e.config.unit()
	switch {
	case e.messages.warming:
		return errno.New(unix.ECONNRESET, "the client left in its warm-up")
	case iterations < uint64(e.config.count):
		return errno.Errorf(unix.ECONNRESET, "the client left after %d of %d %ss", iterations, e.config.count, unit)
	case iterations == 0 && e.config.connections() > 1 && e.messages.gotGoodbye():
		return nil // On a slow link, the client's time can run out before every connection has had a turn.
	case iterations == 0 && e.config.kind() == Ping && !e.messages.peerIsKrpingd():
		return errno.New(unix.ECONNRESET, "the client left before its first ping; the module's fr client does that, and needs a server with fr")
	case iterations == 0:
		return errno.New(unix.ECONNRESET, "the client left before its first "+unit)
	case e.messages.peerIsKrpingd() && !e.messages.gotGoodbye():
		return errno.Errorf(unix.ECONNRESET, "the client went away after %d %ss without finishing: see its log", iterations, unit)
	}
	return nil
}

// leftUnseen judges the error that has ended a server's wait for the goodbye of a client whose
// iterations it cannot see.
func (e *ending) leftUnseen(err error) error {
	switch {
	case errors.Is(err, errOutOfTurn) && !e.messages.peerIsKrpingd():
		return fmt.Errorf("%w: is the client's test %s too?", err, e.config.kind())
	case !errors.Is(err, verbs.ErrPeerDisconnected):
		return harness.During("waiting for the client to finish", err)
	case e.messages.peerIsKrpingd():
		return errno.New(unix.ECONNRESET, "the client went away without finishing: see its log")
	}
	return nil
}
