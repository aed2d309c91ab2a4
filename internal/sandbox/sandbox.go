// Package sandbox runs a command for which /proc/krping exists, and for which modprobe and dmesg
// act on a daemon. It changes nothing that any other process can see.
//
// A Go program cannot enter a user namespace, so it takes three processes, each this program:
//
//  1. [Run] is the one that the user started. It passes signals down and the exit status up.
//  2. The supervisor has a mount namespace of its own. It serves the tree and a shim for /proc,
//     and stays until the last process that the command started has ended.
//  3. The child has another, nested. It mounts the shim over /proc and this program over
//     modprobe and the like, and executes the command.
package sandbox

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// TreeInside is where the command finds the whole tree.
const TreeInside = "/proc/krpingd"

// statusSetupFailed is the exit status when the command never ran, as in env and timeout.
const statusSetupFailed = 125

// stageVariable tells this program which process it is: "supervisor:FD" or "child:FOLDER".
const stageVariable = "KRPINGD_SANDBOX"

// Config says what to run, and with which tree.
type Config struct {
	Command []string
	// Tree provides the tree, in the supervisor. It may mount one at spare, which does not exist yet.
	// The supervisor closes the result when the command ends.
	Tree func(spare string) (dir string, mounted io.Closer, err error)
}

// Run runs the command and returns its exit status. It runs this program again with the same
// arguments, which must lead to the same call.
func Run(config Config) (int, error) {
	stage, argument, _ := strings.Cut(os.Getenv(stageVariable), ":")
	_ = os.Unsetenv(stageVariable)
	switch stage {
	case "supervisor":
		fd, _ := strconv.Atoi(argument)
		unix.CloseOnExec(fd)
		return runSupervisor(config, os.NewFile(uintptr(fd), "link"))
	case "child":
		return runChild(workDir(argument), config.Command)
	}
	return launch()
}

// reexec returns a command that runs this program as a later stage, in a new mount namespace.
func reexec(stage string) *exec.Cmd {
	// By its name, because /proc/self/exe belongs to the old namespace, and in a chroot the next
	// stage could then not find itself.
	self, err := os.Executable()
	return &exec.Cmd{
		Path: self, Err: err, Args: os.Args, Env: append(os.Environ(), stageVariable+"="+stage),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS},
	}
}

// catchSignals leaves alone those that are ignored, so that the command inherits that.
func catchSignals() <-chan os.Signal {
	caught := make(chan os.Signal, 8)
	for _, s := range []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM} {
		if !signal.Ignored(s) {
			signal.Notify(caught, s)
		}
	}
	return caught
}

// launch starts the supervisor. On the link between them, a byte going down is a signal for the
// command, and the one coming up is its status. If the link breaks, the supervisor kills the command.
func launch() (int, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return statusSetupFailed, err
	}
	// The supervisor inherits its end where it is, which leaves the user's descriptor 3 alone.
	unix.CloseOnExec(ends[0])
	link, signals := os.NewFile(uintptr(ends[0]), "link"), catchSignals()

	supervisor := reexec("supervisor:" + strconv.Itoa(ends[1]))
	if os.Geteuid() != 0 {
		supervisor.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		supervisor.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		supervisor.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err := supervisor.Start(); err != nil {
		return statusSetupFailed, explainNamespaceFailure(err)
	}
	_ = unix.Close(ends[1])

	var interrupted atomic.Bool
	go func() { // for as long as the process lives
		for s := range signals {
			number, _ := s.(syscall.Signal)
			interrupted.CompareAndSwap(false, number == unix.SIGINT)
			_, _ = link.Write([]byte{byte(number)})
		}
	}()
	status := awaitStatus(link, supervisor)
	if status == 128+int(unix.SIGINT) && interrupted.Load() {
		// A shell leaves its loop on Ctrl-C only if the command died of it.
		signal.Reset(unix.SIGINT)
		runtime.LockOSThread()
		_ = unix.Tgkill(os.Getpid(), unix.Gettid(), unix.SIGINT)
	}
	return status, nil
}

func awaitStatus(link *os.File, supervisor *exec.Cmd) int {
	var status [1]byte
	if n, _ := link.Read(status[:]); n == 1 {
		return int(status[0])
	}
	_ = supervisor.Wait() // the status says it all
	waited, _ := supervisor.ProcessState.Sys().(syscall.WaitStatus)
	return exitStatus(waited)
}

func explainNamespaceFailure(err error) error {
	cure := "an ordinary user needs user namespaces, which this machine restricts: run as root"
	if os.Geteuid() == 0 {
		cure = "in a container, add --cap-add SYS_ADMIN"
	}
	return fmt.Errorf("cannot make a private mount namespace: %w; %s", err, cure)
}

func exitStatus(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
