package procfs

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

const (
	// An interrupted writer is looked at every pollEvery or, when there are so many that this
	// would take more than a tenth of a core, every pollCost times their number.
	pollEvery = 100 * time.Millisecond
	pollCost  = 500 * time.Microsecond

	harmlessSignals uint64 = 1<<(unix.SIGCHLD-1) | 1<<(unix.SIGWINCH-1) | 1<<(unix.SIGURG-1) |
		1<<(unix.SIGCONT-1) | 1<<(unix.SIGTSTP-1) | 1<<(unix.SIGTTIN-1) | 1<<(unix.SIGTTOU-1) |
		1<<(unix.SIGSTOP-1) | 1<<(unix.SIGPROF-1)
)

var errUnknownSignal = errno.New(unix.ECANCELED,
	"the writer was interrupted, and its signals cannot be read: it is outside the daemon's PID namespace, or /proc is mounted with hidepid and the daemon is not in the group of its gid=")

// runInterruptible runs the commands of one write, with a context that ends when they should.
func (s *Server) runInterruptible(request context.Context, run func(context.Context) syscall.Errno) syscall.Errno {
	if !s.beginWrite() {
		return syscall.ESHUTDOWN
	}
	defer s.writes.Done()

	ctx, cancel := context.WithCancelCause(s.serving)
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		select {
		case <-ctx.Done():
		case <-request.Done():
			caller, _ := fuse.FromContext(request)
			cancel(s.watchWriter(ctx, caller.Pid))
		}
	}()
	code := run(ctx)
	cancel(nil)
	<-watched
	return code
}

// watchWriter returns once the command should stop, or ctx has ended.
//
// The kernel reports one interrupt for each request, whatever the signal, and from then on not
// even SIGKILL ends the writer until it has its reply. So a harmless signal starts a watch.
func (s *Server) watchWriter(ctx context.Context, thread uint32) error {
	s.interrupted.Add(1)
	defer s.interrupted.Add(-1)
	for {
		pending, err := pendingSignals(thread)
		if err == nil && pending&^harmlessSignals != 0 {
			return ErrSignaled
		}
		s.checkConnection() // a forced unmount looks like an interrupt too
		if err != nil {
			return errUnknownSignal
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(max(pollEvery, time.Duration(s.interrupted.Load())*pollCost)):
		}
	}
}

// pendingSignals returns the mask of the signals that wait for a thread and that it does not block.
func pendingSignals(thread uint32) (uint64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	if err != nil {
		return 0, err
	}
	var masks [3]uint64
	for i, field := range []string{"\nSigPnd:\t", "\nShdPnd:\t", "\nSigBlk:\t"} {
		_, rest, _ := strings.Cut(string(status), field)
		hex, _, _ := strings.Cut(rest, "\n")
		if masks[i], err = strconv.ParseUint(hex, 16, 64); err != nil {
			return 0, err
		}
	}
	return (masks[0] | masks[1]) &^ masks[2], nil
}
