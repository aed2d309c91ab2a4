package krping

// A warm-up is the test itself, run once before on the same connection, with no figures and no fault. Its
// goodbye is a warmedUp notice, and the server answers with the same. Both ends then start again from 0.

import (
	"errors"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs"
)

var errWarmedUp = errors.New("the warm-up is over")

// afterWarmup runs test, and before that as a warm-up if there is one.
func (e *endpoint) afterWarmup(test func() error) error {
	c, m := e.config, e.messages
	if !c.warmsUp() {
		return test()
	}
	count, clientCount, duration, faults := c.count, c.clientCount, c.duration, e.faults
	c.count, c.clientCount, c.duration, e.faults = 0, 0, c.warmup, nil
	e.meter.Held, m.warming = true, true
	if err := test(); !errors.Is(err, errWarmedUp) {
		return harness.During("in the warm-up", err)
	}
	c.count, c.clientCount, c.duration, e.faults = count, clientCount, duration, faults
	e.meter.Held, m.warming = false, false
	m.peerGoodbye, m.sentGoodbye, m.hasMessage = notice{}, false, false
	return test()
}

func (e *ending) finishWarmup(iterations uint64) (err error) {
	m := e.messages
	if !m.peerIsKrpingd() {
		return errWarmedUp
	}
	if e.lastRound == nil {
		m.sendGoodbye(notice{kind: warmedUp, iterations: iterations})
	} else {
		m.sendGoodbye(notice{kind: warmedUp, iterations: iterations + 1})
		err = e.lastRound()
	}
	if err == nil {
		err = e.awaitAnswer()
	}
	switch {
	case err != nil:
		return err
	case m.peerGoodbye.kind != warmedUp:
		return errOutOfTurn
	}
	return errWarmedUp
}

// answerWarmup waits for no completion, since the test proper may come in ahead of that.
func (e *ending) answerWarmup() error {
	m := e.messages
	if _, err := m.work.qp.PostSend([]verbs.SendRequest{m.noticeRequest(warmedUp, verbs.Unsignaled)}); err != nil {
		return m.work.postError(err)
	}
	return errWarmedUp
}
