package daemon

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A detached daemon is this program run again, with detachedVariable set. Its standard error is a
// pipe to the first process, on which it writes either why it failed, or readyMark.
const (
	detachedVariable = "KRPINGD_DETACHED"
	readyMark        = "\x00"
)

// Detach starts the daemon in a session of its own, and returns its process ID once it serves.
func Detach() (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 0, fmt.Errorf("cannot find this program to detach it: %w", err)
	}
	child := exec.Command(self, os.Args[1:]...)
	child.Env = append(os.Environ(), detachedVariable+"=1")
	child.Stdin = os.Stdin // for --start /dev/stdin
	child.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	pipe, err := child.StderrPipe()
	if err == nil {
		err = child.Start()
	}
	if err != nil {
		return 0, fmt.Errorf("cannot detach: %w", err)
	}
	said, _ := io.ReadAll(pipe)
	if bytes.HasSuffix(said, []byte(readyMark)) {
		return child.Process.Pid, nil
	}
	if err := child.Wait(); len(said) == 0 {
		return 0, fmt.Errorf("the daemon ended before it was ready: %w", err)
	}
	// fusermount3 may have had its say first.
	text := strings.TrimSpace(string(said))
	last := strings.LastIndexByte(text, '\n') + 1
	fmt.Fprint(os.Stderr, text[:last])
	return 0, errors.New(strings.TrimPrefix(text[last:], "krpingd: "))
}

// IsDetached reports whether Detach started this process.
func IsDetached() bool { return os.Getenv(detachedVariable) != "" }

// ReportReady lets Detach return, and lets go of the caller's directory, input and pipe.
func ReportReady() {
	_ = os.Chdir("/") // staying would only keep a file system busy
	_, _ = os.Stderr.WriteString(readyMark)
	_ = unix.Dup3(unix.Stdout, unix.Stderr, 0) // which is /dev/null
	_ = unix.Dup3(unix.Stdout, unix.Stdin, 0)
}
