//go:build ibverbs

package ibverbs

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// A pump is a goroutine that takes the events of one channel. It waits in Go's poller, and so holds no thread.
type pump struct {
	file    *os.File
	stopped chan struct{}
}

// startPump calls next until that gives EAGAIN, whenever fd is readable. Any other errno means that
// the channel is dead, and goes to broken. So does a panic, after which the pump goes on.
func startPump(fd int, next func() syscall.Errno, broken func(error)) (*pump, error) {
	var own int
	err := unix.SetNonblock(fd, true)
	if err == nil {
		own, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) // the library closes its own
	}
	if err != nil {
		return nil, fmt.Errorf("cannot watch an event channel: %w", err)
	}
	p := &pump{file: os.NewFile(uintptr(own), "rdma events"), stopped: make(chan struct{})}
	raw, _ := p.file.SyscallConn() // fails only for a nil file
	readUntilClosed := func() {
		_ = raw.Read(func(uintptr) bool { // returns when the file is closed
			code := next()
			for code == 0 || code == unix.EINTR {
				code = next()
			}
			if code != unix.EAGAIN {
				broken(code)
			}
			return false
		})
	}
	go func() {
		defer close(p.stopped)
		for err := provider.Catch(readUntilClosed); err != nil; err = provider.Catch(readUntilClosed) {
			provider.Fail(broken, err)
		}
	}()
	return p, nil
}

func (p *pump) stop() {
	if p != nil {
		_ = p.file.Close()
		<-p.stopped
	}
}
