package session

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/errno"
	"github.com/krpingd/krpingd/internal/kmsg"
)

const (
	historySize = 10_000
	logSize     = 32 << 10
)

var errShutdown = errno.New(unix.ESHUTDOWN, "the daemon is ending")

// A Table is the sessions of one process: all that are live, and the last that finished. It owns
// the goroutine of each.
type Table struct {
	// Finished, if set before the first Start, is told each final result.
	Finished func(Result)

	log      *kmsg.Log
	open     context.Context
	shutDown context.CancelCauseFunc

	mu      sync.Mutex
	lastID  uint64
	byID    map[uint64]*Session
	byName  map[string]*Session
	live    []*Session // by ID
	history []*Session // in the order of their ending
}

// NewTable returns an empty table.
func NewTable(log *kmsg.Log) *Table {
	t := &Table{log: log, byID: make(map[uint64]*Session), byName: make(map[string]*Session)}
	t.open, t.shutDown = context.WithCancelCause(context.Background())
	return t
}

// Start makes a session and runs its job.
func (t *Table) Start(spec Spec) *Session {
	ctx, stop := context.WithCancelCause(t.open)
	s := &Session{
		Ring: kmsg.NewRing(logSize), table: t, job: spec.Job, stop: stop,
		ready: make(chan struct{}), done: make(chan struct{}),
		identity: Result{Name: spec.Name, Tool: spec.Tool, Command: kmsg.Escape(spec.Command), Started: time.Now().UTC()},
	}
	if spec.Parent != nil {
		s.identity.Parent = spec.Parent.ID()
	}
	t.add(s)
	go func() {
		err := spec.Job.Run(ctx, s)
		// A shutdown reaches the table's context a moment before each session's.
		s.conclude(err, cmp.Or(context.Cause(ctx), context.Cause(t.open)))
		stop(nil)
		t.retire(s)
	}()
	return s
}

func (t *Table) add(s *Session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastID++
	s.identity.ID = t.lastID
	t.byID[s.ID()], t.live = s, append(t.live, s)
	if name := s.identity.Name; name != "" {
		t.byName[name] = s
	}
}

func (t *Table) retire(s *Session) {
	if t.Finished != nil {
		t.Finished(s.Result())
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	i := slices.Index(t.live, s)
	t.live, t.history = slices.Delete(t.live, i, i+1), append(t.history, s)
	t.forgetOldest(len(t.history) - historySize)
	close(s.done)
}

// forgetOldest does not hand a name back to an earlier session, whose pass a script might then read.
func (t *Table) forgetOldest(count int) {
	for ; count > 0; count-- {
		s := t.history[0]
		t.history[0], t.history = nil, t.history[1:]
		delete(t.byID, s.ID())
		if t.byName[s.identity.Name] == s {
			delete(t.byName, s.identity.Name)
		}
	}
}

// Clear drops the finished sessions.
func (t *Table) Clear() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forgetOldest(len(t.history))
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

// ByName returns the newest session that was given a name, or nil.
func (t *Table) ByName(name string) *Session {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byName[name]
}

// Names returns the names that ByName knows.
func (t *Table) Names() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.byName))
}
