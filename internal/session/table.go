package session

import (
	"cmp"
	"context"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session/guard"
)

// Limits bound a table.
type Limits struct {
	// Live and History count sessions, and LogSize the bytes in the log of each.
	Live, History, LogSize int
	// StuckTimeout is how long a device may overrun a call.
	StuckTimeout time.Duration
}

// DefaultLimits are well above real use.
func DefaultLimits() Limits {
	return Limits{Live: 10_000, History: 10_000, LogSize: 32 << 10, StuckTimeout: guard.StuckLimit}
}

var errShutdown = errno.New(unix.ESHUTDOWN, "the daemon is ending")

// An Observer hears of each session before its job runs, and once its result is final.
type Observer interface {
	Started(*Session)
	Finished(*Session)
}

// A Table is the sessions of one process: all that are live, and the last that finished. It owns
// the goroutine of each.
type Table struct {
	// Observer may be set before the first Start.
	Observer Observer

	log      *kmsg.Log
	limits   Limits
	open     context.Context
	shutDown context.CancelCauseFunc

	mu     sync.Mutex
	lastID uint64
	// admitted counts the jobs that have not returned, apart from refusals.
	admitted int
	byID     map[uint64]*Session
	names    names
	live     []*Session // by ID
	history  []*Session // in the order of their ending
}

// NewTable returns an empty table.
func NewTable(log *kmsg.Log, limits Limits) *Table {
	t := &Table{log: log, limits: limits, byID: make(map[uint64]*Session), names: newNames()}
	t.open, t.shutDown = context.WithCancelCause(context.Background())
	return t
}

// Start makes a session and runs its job.
func (t *Table) Start(spec Spec) *Session {
	ctx, stop := context.WithCancelCause(t.open)
	s := &Session{
		Ring: kmsg.NewRing(t.limits.LogSize), table: t, job: spec.Job, quietPass: spec.QuietPass, tap: spec.Tap, life: ctx, stop: stop,
		ready: make(chan struct{}), done: make(chan struct{}),
		identity: Result{Name: spec.Name, Tool: spec.Tool, Command: escape.Line(spec.Command), Started: time.Now().UTC(), User: spec.User},
	}
	s.identity.Host, _ = os.Hostname() // or it is left out
	s.identity.Version = build.Version
	if spec.Parent != nil {
		s.identity.Parent = spec.Parent.ID()
	}
	job := t.add(s)
	t.tell(Observer.Started, s)
	go func() {
		returned := s.watchStop(ctx)
		err := errno.Catch(func() error {
			defer s.port.finish()
			return job.Run(ctx, s)
		})
		returned()
		t.makeRoom(s)
		s.end(err)
	}()
	return s
}

// tell keeps an observer's bug from costing a session its verdict, or the daemon its life.
func (t *Table) tell(event func(Observer, *Session), s *Session) {
	defer func() {
		if cause := recover(); cause != nil {
			s.log(zerolog.WarnLevel, "krpingd: "+errno.Panicked(cause).Error())
		}
	}()
	if t.Observer != nil {
		event(t.Observer, s)
	}
}

// add returns the session's job, which is a refusal if the table cannot have the one that it came with.
func (t *Table) add(s *Session) Job {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, refused := s.job.(Refusal); !refused && t.checkRoom() != nil {
		s.job = Refusal{t.checkRoom()}
	} else if !refused {
		s.admitted = true
		t.admitted++
	}
	t.lastID++
	s.identity.ID = t.lastID
	t.byID[s.ID()], t.live = s, append(t.live, s)
	t.names.add(s)
	return s.job
}

func (t *Table) checkRoom() error {
	if t.admitted >= t.limits.Live {
		return errno.Errorf(unix.EAGAIN, "the daemon has its limit of %d live sessions (--max-sessions sets this)", t.limits.Live)
	}
	return nil
}

func (t *Table) makeRoom(s *Session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.admitted {
		t.admitted--
	}
}

func (t *Table) retire(s *Session) {
	t.tell(Observer.Finished, s)
	if s.tap != nil {
		s.tap.Finished(s)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	i := slices.Index(t.live, s)
	t.live, t.history = slices.Delete(t.live, i, i+1), append(t.history, s)
	for len(t.history) > t.limits.History {
		t.forget(t.history[0])
		t.history[0], t.history = nil, t.history[1:]
	}
	close(s.done)
}

func (t *Table) forget(s *Session) {
	delete(t.byID, s.ID())
	t.names.drop(s)
}

// Clear drops the finished sessions that user commands.
func (t *Table) Clear(user User) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var kept []*Session
	for _, s := range t.history {
		if user.MayControl(s) {
			t.forget(s)
		} else {
			kept = append(kept, s)
		}
	}
	t.history = kept
}

// Close stops every session with ESHUTDOWN, and waits for them. Later ones stop at once.
func (t *Table) Close() {
	t.shutDown(errShutdown)
	for live := t.Live(""); len(live) > 0; live = t.Live("") {
		<-live[0].done
	}
}

// Refusal is the job of a command that cannot run.
type Refusal struct{ Why error }

// Run implements Job.
func (r Refusal) Run(context.Context, *Session) error { return r.Why }

// Progress implements Job.
func (Refusal) Progress() Progress { return Progress{State: Connecting} }

// Latency implements Job.
func (Refusal) Latency() *Latency { return nil }

// Live returns the live sessions of a tool, or of all if it is empty, oldest first.
func (t *Table) Live(tool string) []*Session {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(t.live), func(s *Session) bool { return tool != "" && s.identity.Tool != tool })
}

// All returns the live and the finished sessions, oldest first.
func (t *Table) All() []*Session {
	t.mu.Lock()
	all := slices.Concat(t.history, t.live)
	t.mu.Unlock()
	slices.SortFunc(all, func(a, b *Session) int { return cmp.Compare(a.ID(), b.ID()) })
	return all
}

// ByID returns a session, or nil.
func (t *Table) ByID(id uint64) *Session {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byID[id]
}

// ByName returns the session that a name means to a reader, or nil. If the reader has ever used the name, that is only the reader's
// own newest session. Otherwise it is the session of the start file, or else that of the only user who has the name.
func (t *Table) ByName(reader User, name string) *Session {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.names.find(reader, name)
}

// HasName reports whether any user has a session of that name.
func (t *Table) HasName(name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.names.newest[name] != nil
}

// Names returns the names that HasName knows.
func (t *Table) Names() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.names.newest))
}

// SetStanding tells the names of the sessions that the start file has started.
func (t *Table) SetStanding(names []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.names.standing = names
}
