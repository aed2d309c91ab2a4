package daemon

// Linux lets a thread write to an RDMA device only if it has the very credentials with which the
// device was opened, and a change of user gives each thread a copy of its own. Only the threads of
// a new program share theirs. So for --user, root mounts and then runs this program again.

import (
	"cmp"
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/daemon/mesh"
	"github.com/krpingd/krpingd/internal/daemon/metrics"
	"github.com/krpingd/krpingd/internal/daemon/tree"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/procfs"
)

// handoverVariable holds the descriptor from which to read the Handover.
const handoverVariable = "KRPINGD_HANDOVER"

// thisProgram works even for a user who cannot reach the program's folder.
const thisProgram = "/proc/self/exe"

// A Handover is what root got for the daemon, and its user might not.
type Handover struct {
	Tree       procfs.Premounted
	Group      int
	StartLines []string
	Conf       *devices.Conf
	// Log and Scrapes are set if their flags are.
	Log, Scrapes Kept
}

// A Kept is a descriptor that stays open across exec.
type Kept int

func keep(file syscall.Conn) (Kept, error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return 0, err
	}
	var fd int
	closed := raw.Control(func(own uintptr) { fd, err = unix.Dup(int(own)) })
	if err := cmp.Or(closed, err); err != nil {
		return 0, fmt.Errorf("cannot keep a file open for --user: %w", err)
	}
	return Kept(fd), nil
}

// File takes the descriptor into use, and keeps it from children.
func (k Kept) File(name string) *os.File {
	unix.CloseOnExec(int(k))
	return os.NewFile(uintptr(k), name)
}

// HandOver mounts the tree, and replaces this process with one of options.User. It returns only an
// error. It first tries all that it can, since nothing can unmount afterwards.
func HandOver(config tree.Config, options Options, conf *devices.Conf, log *os.File) error {
	user, err := lookUpAccount(options.User)
	if err != nil {
		return err
	}
	if err := user.tryToRun(thisProgram); err != nil {
		return err
	}
	h := Handover{Group: user.gid, Conf: conf}
	if group, err := lookUpGroup(options.Group); err != nil {
		return err
	} else if group != nil {
		h.Group = *group
	}
	if h.StartLines, err = ReadStartFile(options.Start); err != nil {
		return err
	}
	if _, err := checkStartLines(options.Start, h.StartLines, config.Host()); err != nil {
		return err
	}
	if options.Mesh.Source != "" {
		if err := mesh.CheckSource(options.Mesh.Source); err != nil {
			return err
		}
	}
	if options.MetricsAddr != "" {
		listener, err := metrics.Listen(options.MetricsAddr)
		if err != nil {
			return err
		}
		if h.Scrapes, err = keep(listener); err != nil {
			return err
		}
	}
	if log != nil {
		if h.Log, err = keep(log); err != nil {
			return err
		}
	}
	if options.Mount == "" {
		return h.runAs(user)
	}
	if h.Tree, err = procfs.Premount(options.Mount, mountOptions(&h.Group)); err != nil {
		return suggestRun(err)
	}
	return options.LeftMounted(h.runAs(user))
}

func (h *Handover) runAs(user *account) error {
	fd, err := unix.MemfdCreate("handover", 0)
	if err != nil {
		return fmt.Errorf("cannot make a file in memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), "handover")
	defer func() { _ = file.Close() }()
	if err := gob.NewEncoder(file).Encode(h); err != nil {
		return err
	}
	if err := user.become(); err != nil {
		return err
	}
	err = syscall.Exec(thisProgram, os.Args, append(os.Environ(), handoverVariable+"="+strconv.Itoa(fd)))
	return fmt.Errorf("cannot run this program again: %w", err)
}

// TakeOver returns what HandOver left, or nil if that did not start this program.
func TakeOver() (*Handover, error) {
	fd, err := strconv.Atoi(os.Getenv(handoverVariable))
	if err != nil {
		return nil, nil
	}
	file := os.NewFile(uintptr(fd), "handover")
	defer func() { _ = file.Close() }()
	var h Handover
	if err := gob.NewDecoder(io.NewSectionReader(file, 0, 1<<30)).Decode(&h); err != nil {
		return nil, fmt.Errorf("cannot use %s, which is for krpingd alone to set: %w", handoverVariable, err)
	}
	threads, _ := filepath.Glob("/proc/self/task/*/comm")
	for _, name := range threads { // or ps would call them "exe"
		_ = os.WriteFile(name, []byte(filepath.Base(os.Args[0])), 0)
	}
	// The user's other processes must not get at root's environment and files through this one.
	return &h, unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

// LeftMounted completes an error that came after root's part of --user.
func (o Options) LeftMounted(err error) error {
	if o.Mount == "" {
		return err
	}
	return fmt.Errorf("%w; with --user, unmounting %s is left to root", err, o.Mount)
}
