package kmsg

import (
	"fmt"
	"io"
	"time"

	"github.com/rs/zerolog"
)

// Format is how the stream is written.
type Format string

// The formats of the stream.
const (
	Text Format = "text"
	JSON Format = "json"
)

// Stream returns a sink that writes each line to out, with its time, level and session.
func Stream(to io.Writer, format Format) Sink {
	recorder := &errorRecorder{to: to}
	var out io.Writer = recorder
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
	logger := zerolog.New(out)
	return func(level zerolog.Level, session uint64, line string) error {
		event := logger.WithLevel(level).Str(zerolog.TimestampFieldName, time.Now().UTC().Format("2006-01-02T15:04:05.000000Z"))
		if session != 0 {
			event.Uint64("session", session)
		}
		event.Msg(line)
		return recorder.err
	}
}

// An errorRecorder keeps a write's error from zerolog, which would print it on standard error.
type errorRecorder struct {
	to  io.Writer
	err error
}

func (r *errorRecorder) Write(line []byte) (int, error) {
	_, r.err = r.to.Write(line)
	return len(line), nil
}
