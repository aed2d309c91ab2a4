package agent

import (
	"context"
	"encoding/json"

	"github.com/krpingd/krpingd/internal/doctor"
)

// An examination is the doctor's check of a link, which waits between calls for the answer to its last question.
type examination struct {
	questions, answers chan json.RawMessage
	stop               context.CancelFunc
	// done is closed when report is set.
	done   chan struct{}
	report *doctor.Report
}

func (x *examination) relay(ctx context.Context, question json.RawMessage) (json.RawMessage, error) {
	for questions, answers := x.questions, chan json.RawMessage(nil); ; questions, answers = nil, x.answers {
		select {
		case questions <- question:
		case answer := <-answers:
			return answer, nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (a *agent) examine(ctx context.Context, e *endpoint, s step) (turn, error) {
	if s.Peer.IsValid() {
		a.startExamination(ctx, e, s)
	}
	x := e.examination
	if x == nil {
		return turn{}, errOutOfOrder
	}
	answers := x.answers
	if s.Peer.IsValid() {
		answers = nil
	}
	for ; ; answers = nil {
		select {
		case answers <- s.Message:
		case question := <-x.questions:
			return turn{Question: question}, nil
		case <-x.done:
			e.examination = nil
			return turn{Findings: x.report.Findings}, nil
		}
	}
}

func (a *agent) startExamination(ctx context.Context, e *endpoint, s step) {
	if old := e.examination; old != nil { // whose responder was lost
		old.stop()
		<-old.done
	}
	ctx, stop := context.WithCancel(ctx)
	x := &examination{questions: make(chan json.RawMessage), answers: make(chan json.RawMessage), stop: stop, done: make(chan struct{})}
	e.examination = x
	a.workers.Go(func() {
		defer close(x.done)
		defer stop()
		x.report = a.node.Examine(ctx, s.Own, s.Peer, x.relay)
	})
}

func (a *agent) respond(ctx context.Context, e *endpoint, s step) (json.RawMessage, error) {
	if s.Peer.IsValid() || s.Message == nil {
		e.endResponse()
	}
	if s.Peer.IsValid() {
		e.responder = a.node.Respond(s.Own, s.Peer, a.port)
	}
	switch {
	case s.Message == nil:
		return nil, nil
	case e.responder == nil:
		return nil, errOutOfOrder
	}
	return e.responder.Answer(ctx, s.Message)
}

func (e *endpoint) endResponse() {
	if e.responder != nil {
		e.responder.Close()
	}
	e.responder = nil
}
