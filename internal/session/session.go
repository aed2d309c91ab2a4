// Package session keeps the table of tests, whatever their tool, and gives each its verdict.
package session

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/kmsg"
)

// A Job is one end of one test, as its tool runs it. Its figures may be asked for at any time.
type Job interface {
	// Run returns nil if the test passed, and the cause of ctx if it was stopped.
	Run(ctx context.Context, s *Session) error
	Progress() Progress
	// Latency is apart from Progress because it costs more. It may be nil.
	Latency() *Latency
}

// A Spec describes a session.
type Spec struct {
	Tool, Command, Name string
	User                User
	Parent              *Session
	Job                 Job
	// QuietPass leaves out the closing line of a pass, for a tool whose output must be another program's.
	QuietPass bool
	// Tap, unless nil, is the session's and its children's.
	Tap Tap
}

// A Tap hears what a command with no daemon would show. A line waits for it.
type Tap interface {
	Log(level zerolog.Level, line string)
	Finished(*Session)
}

// The causes with which a user of the tree stops a session.
var (
	ErrStopRequested  = errno.New(unix.ECANCELED, "stopped through ctl")
	ErrWriterSignaled = errno.New(unix.ECANCELED, "the writer got a signal")
)

// A Session is one command.
type Session struct {
	// Ring has this session's own log lines.
	Ring *kmsg.Ring

	table            *Table
	identity         Result // with only the fields that never change
	quietPass        bool
	tap              Tap
	admitted         bool // guarded by the table
	life             context.Context
	stop             context.CancelCauseFunc
	readying, ending sync.Once
	ready            chan struct{}
	done             chan struct{}
	onIteration      func(time.Duration)
	port             portWatch

	mu sync.Mutex
	// job is dropped at the end, with all that it holds, and final takes its place.
	job   Job
	final Result
	err   error
}

// ID is the session's number.
func (s *Session) ID() uint64 { return s.identity.ID }

// Tool is the name of the session's file.
func (s *Session) Tool() string { return s.identity.Tool }

// Name is the one that the command gave the session, or empty.
func (s *Session) Name() string { return s.identity.Name }

// IsGuest reports whether the session's user has fewer rights than the daemon.
func (s *Session) IsGuest() bool { return s.identity.User.IsGuest() }

// OnIteration is for an [Observer]'s Started, to hear what Timed is told.
func (s *Session) OnIteration(hear func(took time.Duration)) { s.onIteration = hear }

// Timed is how a job tells the time of each iteration.
func (s *Session) Timed(took time.Duration) {
	if s.onIteration != nil {
		s.onIteration(took)
	}
}

// Log adds a line to the log.
func (s *Session) Log(line string) { s.log(zerolog.InfoLevel, line) }

// LogColumns is Log for a line that has tabs.
func (s *Session) LogColumns(line string) {
	s.keep(zerolog.InfoLevel, s.table.log.AddColumns(s.ID(), line))
}

// Warn adds a line that belongs on standard error.
func (s *Session) Warn(line string) { s.log(zerolog.WarnLevel, line) }

// Trace adds a debug line to the log.
func (s *Session) Trace(line string) { s.log(zerolog.DebugLevel, line) }

func (s *Session) log(level zerolog.Level, line string) {
	s.keep(level, s.table.log.Add(level, s.ID(), line))
}

func (s *Session) keep(level zerolog.Level, line string) {
	s.Ring.Add(level, line)
	if s.tap != nil {
		s.tap.Log(level, line)
	}
}

// Tracing reports whether the daemon wants every session's debug lines.
func (s *Session) Tracing() bool { return s.table.log.Debug.Load() }

// Ready is how a job says that it listens or has connected. Only the first call counts.
func (s *Session) Ready() { s.readying.Do(func() { close(s.ready) }) }

// CheckRoom returns the error with which RunChild would now refuse, if it would.
func (s *Session) CheckRoom() error {
	s.table.mu.Lock()
	defer s.table.mu.Unlock()
	return s.table.checkRoom()
}

// RunChild makes a session of one client of a standing server, and waits for its end.
func (s *Session) RunChild(ctx context.Context, job Job) error {
	child := s.table.Start(Spec{Tool: s.identity.Tool, Command: s.identity.Command, User: s.identity.User, Parent: s, Job: job, QuietPass: s.quietPass, Tap: s.tap})
	return child.Wait(ctx, false)
}

// Progress is the cheap part of Result.
func (s *Session) Progress() Progress {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.job == nil {
		return s.final.Progress
	}
	return s.job.Progress()
}

// Result returns the figures so far, or the final ones.
func (s *Session) Result() Result {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.job == nil {
		return s.final
	}
	result := s.identity
	result.Progress, result.Latency = s.job.Progress(), s.job.Latency()
	result.Path = s.port.current()
	return result
}

// Stop asks the session to end, unless it has.
func (s *Session) Stop(cause error) { s.stop(cause) }

// Done is closed once the result is final and, unless the session was abandoned, the port is free.
func (s *Session) Done() <-chan struct{} { return s.done }

// Err is what the session's command gives, once Done is closed.
func (s *Session) Err() error { return s.err }

// Wait stands in for the user who started the session: it waits for the end, and stops the
// session if ctx ends. With background it lets go once the session is ready.
func (s *Session) Wait(ctx context.Context, background bool) error {
	var ready <-chan struct{}
	if background {
		ready = s.ready
	}
	select {
	case <-ready:
		s.table.log.Flush() // a script may look there for the port
		return nil
	case <-s.done:
	case <-ctx.Done():
		s.Stop(context.Cause(ctx))
		<-s.done
		return s.err
	}
	select {
	case <-ready: // how a quick test ended is for its result to say, as with a slow one
		return nil
	default:
		return s.err
	}
}

// end gives the session its verdict. Only the first call counts.
func (s *Session) end(err error) {
	s.ending.Do(func() {
		// A shutdown reaches the table's context a moment before each session's.
		s.conclude(err, cmp.Or(context.Cause(s.life), context.Cause(s.table.open)))
		s.stop(nil)
		s.table.retire(s)
	})
}

// conclude makes the result final, and logs the line that every session ends with.
func (s *Session) conclude(err, stop error) {
	result := s.identity
	bug := errno.Catch(func() error {
		result = s.Result()
		result.PortCounters = s.port.risen()
		return nil
	})
	if bug != nil {
		err = bug
	}
	failedBefore := result.Failures > 0 || result.Clients != nil && result.Clients.Failed > 0
	verdict, err := harness.Judge(err, stop, failedBefore)
	switch verdict {
	case harness.Passed:
		result.State = Passed
		if !s.quietPass {
			s.logVerdict(zerolog.InfoLevel, closingLine(result))
		}
	case harness.Stopped:
		result.State = Stopped
		s.logVerdict(zerolog.WarnLevel, closingLine(result)+"; "+err.Error())
	case harness.Failed:
		err = advise(err, result, s.port.sinceHandshake(), uint8(s.port.tos.Load()))
		result.State, result.Errno, result.Error = Failed, errno.Name(err), escape.Line(err.Error())
		s.logVerdict(zerolog.ErrorLevel, fmt.Sprintf("%s; %s: %s", closingLine(result), result.Errno, result.Error))
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.job, s.final, s.err = nil, result, err
}

// logVerdict does not let a stuck log file keep the verdict back.
func (s *Session) logVerdict(level zerolog.Level, line string) {
	s.keep(level, s.table.log.AddPromptly(level, s.ID(), line))
}

func closingLine(r Result) string {
	who, peer := fmt.Sprint(r.ID), "-"
	if r.Name != "" {
		who += " (" + r.Name + ")" // with no blank before it, a name cannot spell " failed"
	}
	if r.Peer.IsValid() {
		peer = r.Peer.String()
	}
	return fmt.Sprintf("%s: session %s %s: role=%s device=%s peer=%s iterations=%d counters: %v",
		r.Tool, who, r.State, cmp.Or(r.Role, "-"), cmp.Or(r.Device, "-"), peer, r.Iterations, r.Counters)
}
