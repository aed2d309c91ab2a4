// Package cli runs the commands that need no mount, and shows their sessions to a person or a script.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/session"
)

const (
	redrawEvery = 200 * time.Millisecond
	eraseLine   = "\r\x1b[K"
)

// A Console writes the log and the summary to standard output, and failures and the progress line
// to standard error. With JSON, standard output has results and nothing else.
type Console struct {
	JSON bool
	// Sweep makes standard output a table, with a row for each session that passes.
	Sweep bool
	// Attach, unless empty, is the tree of the daemon that runs the session.
	Attach string

	// noSummary is for a tool that prints its own report.
	noSummary bool
	// stop, if set, ends the command when the reader of its output has left.
	stop context.CancelCauseFunc

	mu      sync.Mutex
	drawn   bool
	hasHead bool
	lost    atomic.Pointer[error]
}

func (c *Console) print(to io.Writer, text string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.drawn {
		c.drawn = false
		_, _ = os.Stderr.WriteString(eraseLine)
	}
	if c.stop != nil {
		to = osutil.WatchReader(to, c.stop)
	}
	_, err := io.WriteString(to, text)
	return err
}

// Log is a kmsg.Sink.
func (c *Console) Log(level zerolog.Level, _ uint64, line string) error {
	if c.Sweep && level == zerolog.InfoLevel {
		return nil
	}
	if c.JSON || c.Sweep || level >= zerolog.WarnLevel {
		return c.print(os.Stderr, line+"\n")
	}
	return c.print(os.Stdout, line+"\n")
}

// Started implements [session.Observer].
func (*Console) Started(*session.Session) {}

// Finished shows a final result.
func (c *Console) Finished(s *session.Session) { c.finished(s.Result()) }

// finished does not count a summary as lost if its reader has left, as head does. A result in JSON is always needed.
func (c *Console) finished(result session.Result) {
	if err := c.show(result); err != nil && (c.JSON || !errors.Is(err, unix.EPIPE)) {
		c.lost.Store(&err)
	}
}

// lostResult is why a result could not be shown, if one could not.
func (c *Console) lostResult() error { return *cmp.Or(c.lost.Load(), new(error)) }

// show gives no summary to the clients of a standing server, which have their log lines.
func (c *Console) show(result session.Result) error {
	switch {
	case c.JSON:
		return c.print(os.Stdout, string(result.Line()))
	case c.Sweep && result.State != session.Passed:
	case c.Sweep && !c.hasHead:
		c.hasHead = true
		return c.print(os.Stdout, tableHead(result)+tableRow(result))
	case c.Sweep:
		return c.print(os.Stdout, tableRow(result))
	case result.Parent == 0 && !c.noSummary:
		return c.print(os.Stdout, summary(result))
	}
	return nil
}

func canRedraw() bool { return term.IsTerminal(int(os.Stderr.Fd())) && os.Getenv("TERM") != "dumb" }

// showProgress keeps a line up to date on a terminal, and returns when the session has ended.
func (c *Console) showProgress(s *session.Session) {
	var redraw <-chan time.Time
	if canRedraw() {
		ticker := time.NewTicker(redrawEvery)
		defer ticker.Stop()
		redraw = ticker.C
	}
	for {
		select {
		case <-s.Done():
			_ = c.print(io.Discard, "")
			return
		case <-redraw:
			c.draw(progressLine(s.Result()))
		}
	}
}

// draw cuts the line to the screen, because one that wrapped could not be erased.
func (c *Console) draw(line string) {
	if width, _, err := term.GetSize(int(os.Stderr.Fd())); err == nil && width > 1 {
		line = line[:min(len(line), width-1)]
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drawn = true
	fmt.Fprint(os.Stderr, eraseLine, line)
}
