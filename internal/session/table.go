package session

import (
	"context"
	"slices"
	"sync"

	"github.com/krpingd/krpingd/internal/kmsg"
)

// A Table is the sessions of one process.
type Table struct {
	log *kmsg.Log

	mu     sync.Mutex
	lastID uint64
	live   []*Session // oldest first
}

// NewTable returns an empty table.
func NewTable(log *kmsg.Log) *Table { return &Table{log: log} }

// Run runs a job as a session, and returns the result of its command.
func (t *Table) Run(ctx context.Context, tool string, job Job) error {
	t.mu.Lock()
	t.lastID++
	s := &Session{ID: t.lastID, Tool: tool, Job: job, table: t}
	t.live = append(t.live, s)
	t.mu.Unlock()

	err := s.conclude(job.Run(ctx, s), context.Cause(ctx))

	t.mu.Lock()
	defer t.mu.Unlock()
	t.live = slices.DeleteFunc(t.live, func(other *Session) bool { return other == s })
	return err
}

// Refuse records a command that could not start as a failed session, and returns why.
func (t *Table) Refuse(tool string, why error) error {
	return t.Run(context.Background(), tool, refusal{why})
}

type refusal struct{ why error }

func (r refusal) Run(context.Context, *Session) error { return r.why }
func (refusal) Progress() Progress                    { return Progress{} }

// Live returns the running sessions of a tool, oldest first.
func (t *Table) Live(tool string) []*Session {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(t.live), func(s *Session) bool { return s.Tool != tool })
}
