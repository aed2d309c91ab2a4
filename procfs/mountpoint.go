package procfs

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// A mountPoint is the directory under a mount.
type mountPoint struct {
	path   string
	fsType string
	// source is unique, so that a server never takes its successor's mount for its own.
	source string
	// made lists the directories to remove afterwards, the deepest first.
	made []string
}

// claimMountPoint makes dir ready to mount on, and keeps other servers from it until unlock.
func claimMountPoint(dir, name string) (p *mountPoint, unlock func(), err error) {
	if !isResponsive(dir) {
		return nil, nil, fmt.Errorf("what is mounted at %s does not answer: is its daemon suspended?", dir)
	}
	p = &mountPoint{fsType: "fuse." + name, source: name + ":" + rand.Text()[:8]}
	if p.path, err = realPath(dir); err != nil {
		return nil, nil, fmt.Errorf("cannot use %q as a mount point: %w", dir, err)
	}
	if err := errors.Join(p.removeStaleMount(), p.makeDirs()); err != nil {
		return nil, nil, errors.Join(err, p.removeMadeDirs())
	}
	under, err := os.OpenFile(p.path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot use the mount point: %w", err)
	}
	busy := unix.Flock(int(under.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	_, err = under.Readdirnames(1)
	switch {
	case errors.Is(busy, unix.EWOULDBLOCK) || p.isTaken():
		err = fmt.Errorf("%s is served already: stop that daemon, or choose another mount point", p.path)
	case err == nil:
		err = fmt.Errorf("%s is not empty: a script may have written there while nothing was mounted", p.path)
	case errors.Is(err, io.EOF):
		return p, func() { _ = under.Close() }, nil
	}
	_ = under.Close()
	return nil, nil, err
}

// isResponsive reports whether the file system at dir answers. If not, it leaves a goroutine in the
// kernel, since nothing can cancel the call.
func isResponsive(dir string) bool {
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		_ = unix.Statfs(dir, new(unix.Statfs_t)) // an error is an answer too
	}()
	select {
	case <-answered:
		return true
	case <-time.After(5 * time.Second):
		return false
	}
}

// realPath returns the path by which the mount table knows dir, which may be absent or stale.
func realPath(dir string) (string, error) {
	if dir == "" {
		return "", unix.ENOENT
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	resolved, err := filepath.EvalSymlinks(dir)
	if failed, ok := errors.AsType[*fs.PathError](err); ok && isDisconnected(failed) && filepath.Base(failed.Path) != filepath.Base(dir) {
		return failed.Path, nil // dir is a link to a stale mount
	}
	if err == nil || dir == filepath.Dir(dir) {
		return resolved, err
	}
	parent, err := realPath(filepath.Dir(dir))
	return filepath.Join(parent, filepath.Base(dir)), err
}

func isDisconnected(err error) bool {
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
}

func (p *mountPoint) removeStaleMount() error {
	if !isDisconnected(unix.Statfs(p.path, new(unix.Statfs_t))) || !p.isTaken() {
		return nil
	}
	// A server that is starting beside this one may have been quicker.
	if err := detach(p.path); err != nil && isDisconnected(unix.Statfs(p.path, new(unix.Statfs_t))) {
		return err
	}
	if info, err := os.Stat(p.path); err == nil && info.Mode() == fs.ModeDir|madeMode {
		p.made = []string{p.path}
	}
	return nil
}
