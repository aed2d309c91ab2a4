package procfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A Premounted is a mount that nothing serves yet. Whoever enters it waits until something does.
type Premounted struct {
	// Device is a descriptor that stays open across exec.
	Device int
	// Source tells this mount from all others.
	Source string
	// Made lists the directories that were made for it, the deepest first.
	Made []string
}

// Premount is the part of [Mount] that takes root. The process can then become another user, run
// a program, and call [Premounted.Serve] in that. The tree then belongs to that user, who can enter
// it only if it has a Group, and cannot unmount it.
func Premount(dir string, options Options) (Premounted, error) {
	point, unlock, err := claimMountPoint(dir, options.name())
	if err != nil {
		return Premounted{}, err
	}
	defer unlock()

	device, err := unix.Open("/dev/fuse", unix.O_RDWR, 0)
	if err != nil {
		return Premounted{}, point.cannotMount(err, options)
	}
	data := fmt.Sprintf("fd=%d,rootmode=%o,user_id=%d,group_id=%d,max_read=%d,default_permissions",
		device, unix.S_IFDIR, os.Geteuid(), os.Getegid(), maxTransfer)
	if options.Group != nil {
		data += ",allow_other"
	}
	if err := unix.Mount(point.source, point.path, point.fsType, unix.MS_NOSUID|unix.MS_NODEV, data); err != nil {
		_ = unix.Close(device)
		return Premounted{}, point.cannotMount(err, options)
	}
	return Premounted{Device: device, Source: point.source, Made: point.made}, nil
}

// Serve is the rest of [Mount], and takes the same options as [Premount] did.
func (p Premounted) Serve(root Dir, options Options) (*Server, error) {
	point := &mountPoint{source: p.Source, made: p.Made}
	var found bool
	point.path, found = point.find()
	if !found {
		return nil, errors.Join(errno.New(unix.ENOENT, "the tree was unmounted before it was served"), unix.Close(p.Device))
	}
	s, err := serve(point, fmt.Sprintf("/dev/fd/%d", p.Device), root, options)
	if err != nil {
		return nil, err
	}
	if err := refusePolling(point.path); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// refusePolling does what go-fuse does for a mount whose path it knows. Once one poll has been
// refused, the kernel sends none for Go's poller, which would hold a thread that must answer it.
func refusePolling(dir string) error {
	fd, err := unix.Open(filepath.Join(dir, ".go-fuse-epoll-hack"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "enter", Path: dir, Err: err}
	}
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0) // the asking is what counts
	return unix.Close(fd)
}
