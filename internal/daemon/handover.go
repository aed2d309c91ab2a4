package daemon

// Linux lets a thread write to an RDMA device only if it has the very credentials with which the
// device was opened, and a change of user gives each thread a copy of its own. Only the threads of
// a new program share theirs. So for --user, root mounts and then runs this program again.

import (
	"encoding/gob"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/tree"
	"github.com/krpingd/krpingd/procfs"
)

// handoverVariable holds the descriptor from which to read the Handover.
const handoverVariable = "KRPINGD_HANDOVER"

// A Handover is what root got for the daemon, and its user might not.
type Handover struct {
	Tree       procfs.Premounted
	Group      int
	StartLines []string
	// Log is the descriptor of the log file, if there is one.
	Log int
}

// HandOver mounts the tree, and replaces this process with one of options.User. It returns only an
// error. It first tries all that it can, since nothing can unmount afterwards.
func HandOver(config tree.Config, options Options, log *os.File) error {
	user, err := lookUpAccount(options.User)
	if err != nil {
		return err
	}
	h := Handover{Group: user.gid}
	if group, err := lookUpGroup(options.Group); err != nil {
		return err
	} else if group != nil {
		h.Group = *group
	}
	if h.StartLines, err = readStartFile(options.Start); err != nil {
		return err
	}
	if _, err := checkStartLines(options.Start, h.StartLines, config.Tools()); err != nil {
		return err
	}
	if options.MetricsAddr != "" {
		scrapes, err := config.Metrics.Serve(options.MetricsAddr)
		if err != nil {
			return err
		}
		_ = scrapes.Close() // it was only a trial
	}
	if log != nil {
		if h.Log, err = unix.Dup(int(log.Fd())); err != nil {
			return fmt.Errorf("cannot keep the log file open: %w", err)
		}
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
	// This path works even where the user cannot reach the program's folder.
	err = syscall.Exec("/proc/self/exe", os.Args, append(os.Environ(), handoverVariable+"="+strconv.Itoa(fd)))
	return fmt.Errorf("user %d cannot run this program: %w", user.uid, err)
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
	// Or ps would call it "exe".
	_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0)
	return &h, nil
}

// LeftMounted completes an error that came after root's part of --user.
func (o Options) LeftMounted(err error) error {
	return fmt.Errorf("%w; with --user, unmounting %s is left to root", err, o.Mount)
}
