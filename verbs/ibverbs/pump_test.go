//go:build ibverbs && lab

package ibverbs

import (
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestAPumpReportsAPanicAndGoesOn(t *testing.T) {
	var pipe [2]int
	testenv.Must(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	defer func() { _, _ = unix.Close(pipe[0]), unix.Close(pipe[1]) }()
	events, failures := make(chan byte, 1), make(chan error, 1)
	p, err := startPump(pipe[0], func() syscall.Errno {
		var event [1]byte
		if _, err := unix.Read(pipe[0], event[:]); err != nil {
			return unix.EAGAIN
		}
		if event[0] == '!' {
			panic("oops")
		}
		events <- event[0]
		return 0
	}, func(cause error) { failures <- cause })
	testenv.Must(t, err)
	defer p.stop()

	_, err = unix.Write(pipe[1], []byte("!a"))
	testenv.Must(t, err)
	testenv.Fails(t, <-failures, unix.EIO, "panic: oops")
	testenv.Equal(t, "the next event", <-events, 'a')
}
