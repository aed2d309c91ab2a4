package osutil

import (
	"context"
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

var errReaderLeft = errors.New("nobody reads the output")

// WatchReader returns a writer to out that calls stop when a write finds that the reader of a pipe has left.
// A command uses it to end in an orderly way where SIGPIPE would kill another program.
func WatchReader(out io.Writer, stop context.CancelCauseFunc) io.Writer {
	return watchedWriter{out: out, stop: stop}
}

type watchedWriter struct {
	out  io.Writer
	stop context.CancelCauseFunc
}

func (w watchedWriter) Write(text []byte) (int, error) {
	n, err := w.out.Write(text)
	if errors.Is(err, unix.EPIPE) {
		w.stop(errReaderLeft)
	}
	return n, err
}
