package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// A workDir is a tmpfs that only the sandbox sees.
type workDir string

func (w workDir) realProc() string { return filepath.Join(string(w), "real") }
func (w workDir) shimProc() string { return filepath.Join(string(w), "proc") }
func (w workDir) bin() string      { return filepath.Join(string(w), "bin") }

func makeWorkDir() (workDir, error) {
	// As a slave the namespace still sees the machine's new mounts, and shows it none of its own.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return "", explainNamespaceFailure(err)
	}
	temp, err := filepath.Abs(os.TempDir())
	if err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(temp, ".krpingd-")
	if err != nil {
		return "", err
	}
	w := workDir(dir)
	if err = unix.Mount("krpingd", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err == nil {
		err = errors.Join(w.mkdir(w.realProc()), w.mkdir(w.shimProc()), w.mkdir(w.bin()))
	}
	if err == nil {
		err = unix.Mount("/proc", w.realProc(), "", unix.MS_BIND|unix.MS_REC, "")
	}
	if err != nil {
		w.remove()
		return "", fmt.Errorf("cannot set up %s: %w", dir, err)
	}
	return w, nil
}

// mkdir ignores the umask, since a command may change to another user.
func (workDir) mkdir(path string) error {
	return errors.Join(os.Mkdir(path, 0o700), os.Chmod(path, 0o755))
}

func (w workDir) remove() {
	_ = unix.Unmount(string(w), unix.MNT_DETACH) // the namespace takes it along in any case
	_ = os.Remove(string(w))
}

// runSupervisor runs the command, and returns its status once all that it started has ended.
func runSupervisor(config Config, link *os.File) (int, error) {
	catchSignals() // and drop them: they are the command's, which gets its own
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	runtime.LockOSThread() // the command's death signal hangs on the thread that starts it
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return statusSetupFailed, err
	}
	work, err := makeWorkDir()
	if err != nil {
		return statusSetupFailed, err
	}
	defer work.remove()

	status, err := runCommand(config, work, link)
	if err != nil {
		return statusSetupFailed, err
	}
	if !reapChildren(unix.WNOHANG) {
		// Background jobs still need their /proc. The user need not wait for them, and neither
		// must a reader of the output, such as ssh.
		_, _ = link.Write([]byte{byte(status)})
		redirectInherited()
		reapChildren(0)
	}
	return status, nil
}

// runCommand runs the command between the making of its tree and the end of it.
func runCommand(config Config, work workDir, link *os.File) (int, error) {
	tree, mounted, err := config.Tree(filepath.Join(string(work), "tree"))
	if err != nil {
		return 0, err
	}
	defer func() { _ = mounted.Close() }() // the namespace ends what this cannot
	if err := mountShim(work, tree); err != nil {
		return 0, err
	}

	command := reexec("child:" + string(work))
	command.SysProcAttr.Pdeathsig = unix.SIGKILL
	if err := command.Start(); err != nil {
		return 0, explainNamespaceFailure(err)
	}
	go relaySignals(link, command.Process) // for as long as the process lives

	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if pid == command.Process.Pid {
			return exitStatus(status), nil
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 0, err
		}
	}
}

// relaySignals passes on what the first process got, unless that was a key such as Ctrl-C. A key
// signals the whole process group, and so the command and the supervisor too.
func relaySignals(link *os.File, command *os.Process) {
	const together = 100 * time.Millisecond
	keys := map[syscall.Signal]chan os.Signal{unix.SIGINT: make(chan os.Signal, 1), unix.SIGQUIT: make(chan os.Signal, 1)}
	for key, own := range keys {
		if !signal.Ignored(key) {
			signal.Notify(own, key)
		}
	}
	for {
		var number [1]byte
		if _, err := link.Read(number[:]); err != nil {
			_ = command.Kill()
			return
		}
		s := syscall.Signal(number[0])
		if group, _ := unix.Getpgid(command.Pid); keys[s] != nil && group == unix.Getpgrp() {
			select {
			case <-keys[s]:
				continue
			case <-time.After(together):
			}
		}
		_ = command.Signal(s)
	}
}

// reapChildren reports whether none is left.
func reapChildren(options int) bool {
	for {
		pid, err := syscall.Wait4(-1, nil, options, nil)
		if pid == 0 || err != nil && !errors.Is(err, unix.EINTR) {
			return pid != 0
		}
	}
}

// redirectInherited points at /dev/null the descriptors that came from the user, which are the
// ones that an exec would keep.
func redirectInherited() {
	null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	for fd := range osutil.OpenDescriptors() {
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Dup3(null, fd, 0)
		}
	}
}
