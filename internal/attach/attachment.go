package attach

import (
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
)

const (
	// Past maxUnread events a session waits for its command, as it would for a terminal.
	// After readLimit of waiting, its events are dropped until the command reads again.
	maxUnread, readLimit = 4096, 5 * time.Second
)

var (
	errCommandLeft = errno.New(unix.ECANCELED, "the command that started the session has ended")
	errNoSession   = errno.New(unix.EPROTO, "the connection has no session")
)

// A Starter starts the session of a command, with a tap. inBackground says that the command asks for that.
type Starter func(c Command, tap session.Tap) (s *session.Session, inBackground bool, err error)

// Sessions serves the session methods of one connection.
type Sessions struct {
	start   Starter
	life    context.Context
	end     context.CancelCauseFunc
	waiters sync.WaitGroup

	mu      sync.Mutex
	current *attachment
}

// ServeSessions adds the session methods to mux. The caller must call Close when the connection has ended.
func ServeSessions(mux rpc.Mux, start Starter) *Sessions {
	s := &Sessions{start: start}
	s.life, s.end = context.WithCancelCause(context.Background())
	StartSession.Handle(mux, s.begin)
	ReadOutput.Handle(mux, func(ctx context.Context, wait time.Duration) (Output, error) {
		if a := s.attached(); a != nil {
			return a.read(ctx, wait), nil
		}
		return Output{}, errNoSession
	})
	StopSession.Handle(mux, func(_ context.Context, why string) (rpc.None, error) {
		if a := s.attached(); a != nil {
			a.session.Stop(errno.New(unix.ECANCELED, why))
			return rpc.None{}, nil
		}
		return rpc.None{}, errNoSession
	})
	return s
}

// Close stops the session, unless it has been left in the background, and waits for its end.
func (s *Sessions) Close() {
	s.end(errCommandLeft)
	s.waiters.Wait()
}

func (s *Sessions) attached() *attachment {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

func (s *Sessions) begin(_ context.Context, c Command) (_ rpc.None, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil && s.current.life.Err() == nil {
		return rpc.None{}, errno.New(unix.EBUSY, "the connection has a session already")
	}
	a := &attachment{arrived: make(chan struct{}, 1), taken: make(chan struct{}, 1)}
	life, detach := context.WithCancel(s.life)
	a.life = life
	var inBackground bool
	if a.session, inBackground, err = s.start(c, a); err != nil {
		detach()
		return rpc.None{}, err
	}
	s.current = a
	s.waiters.Go(func() {
		defer detach()
		_ = a.session.Wait(s.life, inBackground) // The result has the error.
	})
	return rpc.None{}, nil
}

// An attachment keeps the events of one session until its command has read them. It is the session's [session.Tap].
type attachment struct {
	session *session.Session
	// life ends when the session is over or is left in the background, or when the command has gone.
	life context.Context
	// arrived wakes the reader, and taken wakes a line that waits for room.
	arrived, taken chan struct{}

	mu         sync.Mutex
	events     []Event
	isDropping bool
}

func wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (a *attachment) Log(level zerolog.Level, line string) { a.add(Event{Level: level, Line: line}) }

// Finished leaves out the session's own result, which the last Output has.
func (a *attachment) Finished(s *session.Session) {
	if result := s.Result(); result.Parent != 0 {
		a.add(Event{Result: &result})
	}
}

func (a *attachment) add(e Event) {
	for a.life.Err() == nil && !a.tryAdd(e) {
		select {
		case <-a.taken:
		case <-a.life.Done():
		case <-time.After(readLimit):
			a.beginDropping()
		}
	}
}

// tryAdd reports whether it has dealt with the event. A warning or a verdict has room beyond the usual limit.
func (a *attachment) tryAdd(e Event) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.events) < maxUnread || e.Level > zerolog.InfoLevel && len(a.events) < 2*maxUnread {
		a.events = append(a.events, e)
		wake(a.arrived)
		return true
	}
	return a.isDropping
}

func (a *attachment) beginDropping() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.isDropping {
		a.events = append(a.events, Event{Level: zerolog.WarnLevel, Line: "krpingd: lines are left out here, since they were not read"})
	}
	a.isDropping = true
}

func (a *attachment) read(ctx context.Context, wait time.Duration) Output {
	select {
	case <-a.arrived:
	case <-a.life.Done():
	case <-time.After(wait):
	case <-ctx.Done():
	}
	out := Output{IsOver: a.life.Err() != nil} // This comes first, so that no event can follow the last Output.
	a.mu.Lock()
	out.Events, a.events, a.isDropping = a.events, nil, false
	a.mu.Unlock()
	wake(a.taken)
	out.Now = a.session.Result()
	return out
}
