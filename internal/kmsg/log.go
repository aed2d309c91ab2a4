// Package kmsg is the daemon's log: a ring that stands in for the kernel's, and a zerolog stream
// that drops nothing.
package kmsg

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/rs/zerolog"
)

const ringSize = 4 << 20

// Format is how the stream is written.
type Format string

// The formats of the stream.
const (
	Text Format = "text"
	JSON Format = "json"
)

// A Log takes lines from any goroutine.
type Log struct {
	// Debug says whether every session traces.
	Debug atomic.Bool
	Ring  *Ring

	mu     sync.Mutex // keeps the ring and the stream in the same order
	stream zerolog.Logger
}

// New returns a log whose stream goes to out.
func New(out io.Writer, format Format) *Log {
	if out == io.Discard {
		return &Log{Ring: NewRing(ringSize), stream: zerolog.Nop()}
	}
	if format == Text {
		out = zerolog.ConsoleWriter{
			Out: out, NoColor: true, FieldsExclude: []string{"session"},
			PartsOrder:      []string{zerolog.TimestampFieldName, zerolog.LevelFieldName, "session", zerolog.MessageFieldName},
			FormatTimestamp: func(text any) string { return fmt.Sprint(text) },
			FormatPartValueByName: func(id any, _ string) string {
				if id == nil {
					return ""
				}
				return fmt.Sprintf("[%v]", id)
			},
		}
	}
	return &Log{Ring: NewRing(ringSize), stream: zerolog.New(out)}
}

// Add logs a line of a session, or of the daemon if session is 0. It returns the line as logged.
func (l *Log) Add(level zerolog.Level, session uint64, line string) string {
	line = Escape(line)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Ring.Add(line)
	event := l.stream.WithLevel(level).Str(zerolog.TimestampFieldName, time.Now().UTC().Format("2006-01-02T15:04:05.000000Z"))
	if session != 0 {
		event.Uint64("session", session)
	}
	event.Msg(line)
	return line
}

// Escape keeps text from starting a line or steering a terminal, by writing each byte of an
// unprintable character as \xNN.
func Escape(text string) string {
	unprintable := func(r rune) bool { return r == utf8.RuneError || !unicode.IsPrint(r) }
	if !strings.ContainsFunc(text, unprintable) {
		return text
	}
	var escaped strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unprintable(r) {
			for _, b := range []byte(text[:size]) {
				fmt.Fprintf(&escaped, `\x%02x`, b)
			}
		} else {
			escaped.WriteRune(r)
		}
		text = text[size:]
	}
	return escaped.String()
}
