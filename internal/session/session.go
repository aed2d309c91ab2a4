// Package session keeps the table of tests, whatever their tool, and gives each its verdict.
package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/errno"
)

// A Job is one end of one test, as its tool runs it.
type Job interface {
	// Run returns nil if the test passed, and the cause of ctx if it was stopped.
	Run(ctx context.Context, s *Session) error
	// Progress may be called at any time.
	Progress() Progress
}

// Progress is how far a job has come.
type Progress struct {
	Role, Device string
	Connected    bool
	Peer         netip.AddrPort
	Iterations   uint64
	Counters     Counters
}

// Counters count the work that a session posted and that has completed.
type Counters struct {
	SendBytes, SendMsgs   uint64
	RecvBytes, RecvMsgs   uint64
	WriteBytes, WriteMsgs uint64
	ReadBytes, ReadMsgs   uint64
}

// String gives the counters as the krping module prints them.
func (c Counters) String() string {
	return fmt.Sprint(c.SendBytes, c.SendMsgs, c.RecvBytes, c.RecvMsgs, c.WriteBytes, c.WriteMsgs, c.ReadBytes, c.ReadMsgs)
}

// A Session is one command.
type Session struct {
	ID   uint64
	Tool string
	Job  Job

	table *Table
}

// Log adds a line to the log.
func (s *Session) Log(line string) { s.table.log.Add(zerolog.InfoLevel, s.ID, line) }

// Trace adds a debug line to the log.
func (s *Session) Trace(line string) { s.table.log.Add(zerolog.DebugLevel, s.ID, line) }

// Tracing reports whether the daemon wants every session's debug lines.
func (s *Session) Tracing() bool { return s.table.log.Debug.Load() }

// conclude logs the line that every session ends with, and returns the result of its command.
func (s *Session) conclude(err, stop error) error {
	if err == nil && errors.Is(stop, unix.ESHUTDOWN) {
		err = stop // nobody asked for this stop, so it is no pass
	}
	level, verdict, why := zerolog.InfoLevel, "passed", ""
	switch {
	case err == nil:
	case stop != nil && errors.Is(err, stop):
		level, verdict, why = zerolog.WarnLevel, "stopped", "; "+err.Error()
	default:
		level, verdict, why = zerolog.ErrorLevel, "failed", fmt.Sprintf("; %s: %v", unix.ErrnoName(errno.Of(err)), err)
	}
	p, peer := s.Job.Progress(), "-"
	if p.Peer.IsValid() {
		peer = p.Peer.String()
	}
	s.table.log.Add(level, s.ID, fmt.Sprintf("%s: session %d %s: role=%s device=%s peer=%s iterations=%d counters: %v%s",
		s.Tool, s.ID, verdict, cmp.Or(p.Role, "-"), cmp.Or(p.Device, "-"), peer, p.Iterations, p.Counters, why))
	return err
}
