package fabric

import (
	"fmt"
	"io"
	"time"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// A Meter shows how far a run has come: on a terminal in one line that it rewrites, and elsewhere in a line now and then.
type Meter struct {
	To io.Writer
	// Columns is the terminal's, or 0 if To is none.
	Columns int

	step            string
	began, lastLine time.Time
	// first is how much of the step was done when it began.
	first int
}

// Show is for Options.Progress.
func (m *Meter) Show(step string, done, total int) {
	now, pause := time.Now(), 5*time.Second
	if m.Columns > 0 {
		pause = 100 * time.Millisecond
	} else if step == m.step { // A step that takes days must not fill a log.
		pause = min(max(pause, now.Sub(m.began)/20), 10*time.Minute)
	}
	if step != m.step || done < m.first {
		m.step, m.began, m.first = step, now, done
		m.lastLine = now.Add(time.Second - pause) // by when there is a time to tell
		if m.Columns > 0 || total == 0 {
			pause, m.lastLine = 0, now
		}
	}
	if now.Sub(m.lastLine) < pause {
		return
	}
	m.lastLine = now
	text := step
	if total > 0 {
		text += fmt.Sprintf(": %d of %d", done, total)
	}
	if done > m.first && total > 0 {
		left := time.Duration(float64(now.Sub(m.began)) * float64(total-done) / float64(done-m.first))
		text += fmt.Sprintf(", about %v left", max(left.Round(time.Second), time.Second))
	}
	if m.Columns > 0 {
		_, _ = fmt.Fprintf(m.To, "\r%.*s\x1b[K", m.Columns-1, escape.Line(text))
	} else {
		_, _ = fmt.Fprintln(m.To, escape.Line(text))
	}
}

// Clear takes the line off a terminal.
func (m *Meter) Clear() {
	if m.Columns > 0 && m.step != "" {
		_, _ = io.WriteString(m.To, "\r\x1b[K")
	}
}
