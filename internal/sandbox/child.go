package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

// The exit statuses of a shell that cannot run a command.
const (
	statusCannotRun = 126
	statusNotFound  = 127
)

// runChild sets up the child's namespace and executes the command. It returns only if it could not.
func runChild(work workDir, command []string) (int, error) {
	runtime.LockOSThread() // the filter is the thread's, and must be the one that execs
	if err := setupMounts(work); err != nil {
		return statusSetupFailed, fmt.Errorf("cannot set up the command's namespace: %w", err)
	}
	path, err := exec.LookPath(command[0])
	if err == nil || errors.Is(err, exec.ErrDot) {
		err = unix.Exec(path, command, os.Environ())
	}
	if errors.Is(err, unix.ENOEXEC) { // a script with no #! line
		err = unix.Exec("/bin/sh", append([]string{"sh", path}, command[1:]...), os.Environ())
	}
	if failure, ok := errors.AsType[*exec.Error](err); ok {
		err = failure.Err
	}
	status := statusCannotRun
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = statusNotFound
	}
	return status, fmt.Errorf("cannot run %s: %w", command[0], err)
}

func setupMounts(work workDir) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// A copy by bind mount can be run by any user, wherever the program itself lies.
	program := filepath.Join(string(work), "krpingd")
	if err := errors.Join(os.WriteFile(program, nil, 0o600), bindOver(program, self)); err != nil {
		return err
	}
	addMissingTools(work, program)
	if err := errors.Join(hideHostTools(program), symlinkAll(work.bin(), program, StandIns())); err != nil {
		return err
	}
	if info, err := os.Lstat("/dev/kmsg"); err == nil {
		if info.Mode().IsRegular() { // an outer sandbox's bind mount, on which nothing can be mounted
			_ = unix.Unmount("/dev/kmsg", unix.MNT_DETACH)
		}
		if err := bindOver("/dev/kmsg", filepath.Join(work.shimProc(), filepath.Base(TreeInside), ".exec", "kmsg")); err != nil {
			return err
		}
	}
	return errors.Join(
		unix.Mount(work.shimProc(), "/proc", "", unix.MS_BIND, ""),
		os.Setenv("PATH", work.bin()+":"+cmp.Or(os.Getenv("PATH"), "/usr/sbin:/usr/bin:/sbin:/bin")),
		forbidKernelCalls(),
	)
}
