package dapl

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/kdapl"
)

// Mode is a way of getting events.
type Mode uint8

// The ways of getting events.
const (
	Block Mode = iota
	Poll
	Upcall
)

// Events is an EVD, and the way in which one goroutine gets its events.
type Events struct {
	EVD *kdapl.EVD
	// EmptyPolls counts the dequeues that found nothing.
	EmptyPolls int

	mode    Mode
	yielder loop.Yielder
	// An upcall waits until its event is taken from handed, so the EVD remains the only queue.
	handed chan kdapl.Event
	freed  chan struct{}
}

// CreateEvents makes an EVD that lasts as long as the scope.
func (s *Scope) CreateEvents(ia *kdapl.IA, length int, flags kdapl.EVDFlags, mode Mode) (_ *Events, err error) {
	e := &Events{mode: mode, handed: make(chan kdapl.Event), freed: make(chan struct{})}
	config := kdapl.EVDConfig{QueueLen: length, Flags: flags}
	if mode == Upcall {
		config.Policy, config.Upcall = kdapl.UpcallSingleInstance, e.hand
	}
	if e.EVD, err = ia.CreateEVD(config); err != nil {
		return nil, err
	}
	s.Add(func() error {
		close(e.freed)
		return e.EVD.Free()
	})
	return e, nil
}

func (e *Events) hand(event kdapl.Event, _ bool) {
	select {
	case e.handed <- event:
	case <-e.freed:
	}
}

// Next returns the next event, or the cause of ctx.
func (e *Events) Next(ctx context.Context) (event kdapl.Event, err error) {
	if ctx.Err() != nil { // or else a test whose events are always ready could not be stopped
		return event, context.Cause(ctx)
	}
	switch e.mode {
	case Upcall:
		select {
		case event = <-e.handed:
		case <-ctx.Done():
			err = ctx.Err()
		}
	case Poll:
		event, err = e.poll(ctx)
	case Block:
		event, err = e.EVD.Wait(ctx)
	}
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}
	return event, err
}

func (e *Events) poll(ctx context.Context) (kdapl.Event, error) {
	for e.yielder.Reset(); ; e.yielder.Idle() {
		event, err := e.EVD.Dequeue()
		if !errors.Is(err, kdapl.ErrQueueEmpty) || ctx.Err() != nil {
			return event, err
		}
		e.EmptyPolls++
	}
}

// A Watch is a [harness.Watch] that can wait for events.
type Watch struct{ harness.Watch }

// Watch returns a watch that lasts as long as ctx and the scope.
func (r *Run) Watch(ctx context.Context, scope *Scope) Watch {
	return Watch{r.Options.Watch(ctx, &scope.Scope)}
}

// Next returns an event that the peer owes.
func (w Watch) Next(events *Events) (kdapl.Event, error) {
	w.Arm()
	defer w.Disarm()
	return events.Next(w.Context)
}

// Complete waits for a DTO to succeed.
func (w Watch) Complete(events *Events) error {
	event, err := w.Next(events)
	return cmp.Or(err, DTOError(event))
}

// Receive waits for a message of exactly that length.
func (w Watch) Receive(events *Events, length int) error {
	event, err := w.Next(events)
	return cmp.Or(err, MessageError(event, length))
}

var errLocalEP = errno.New(unix.EPROTO, kdapl.DTOLocalEP.String())

// DTOError returns nil for a DTO that succeeded. For a flush, it is why the connection ended.
func DTOError(event kdapl.Event) error {
	switch {
	case event.Status == kdapl.DTOSuccess:
		return nil
	case event.Status == kdapl.DTOFlushed && event.Err != nil:
		return fmt.Errorf("%w (the %v ended with %v)", event.Err, event.Op, event.Status)
	case errors.Is(event.Err, unix.ETIMEDOUT), errors.Is(event.Err, unix.ENETDOWN):
		return fmt.Errorf("the %v ended with %v: %w", event.Op, event.Status, event.Err)
	case event.Status == kdapl.DTOLocalEP:
		return fmt.Errorf("the %v ended with %w: %w", event.Op, errLocalEP, event.Err)
	}
	return errno.Errorf(unix.EPROTO, "the %v ended with %v: %v", event.Op, event.Status, event.Err)
}

// MessageError is DTOError for a receive, which must also have exactly that length.
func MessageError(event kdapl.Event, length int) error {
	if event.Status == kdapl.DTOSuccess && event.Length != length {
		return errno.Errorf(unix.EPROTO, "the peer sent %d bytes where %d were due", event.Length, length)
	}
	return DTOError(event)
}
