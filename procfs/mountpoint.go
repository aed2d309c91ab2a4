package procfs

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// madeMode marks a mount point that a server made, so that the next can remove it if this one is killed.
const madeMode = fs.ModeSticky | 0o700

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

// find returns where this server's mount is now.
func (p *mountPoint) find() (path string, found bool) {
	mounts, _ := p.ownMounts()
	if len(mounts) == 0 {
		return "", false
	}
	// The others are bind mounts that someone else made.
	i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == p.path })
	return mounts[max(i, 0)].Mountpoint, true
}

func (p *mountPoint) isGone() bool {
	mounts, err := p.ownMounts()
	return err == nil && len(mounts) == 0
}

func (p *mountPoint) ownMounts() ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Source != p.source, false })
}

// isTaken reports whether any server of this kind, dead or alive, has a mount at the path.
func (p *mountPoint) isTaken() bool {
	mounts, _ := mountinfo.GetMounts(mountinfo.FSTypeFilter(p.fsType))
	return slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == p.path })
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

func (p *mountPoint) makeDirs() error {
	var absent []string
	for dir := p.path; errors.Is(unix.Access(dir, unix.F_OK), unix.ENOENT); dir = filepath.Dir(dir) {
		absent = append(absent, dir)
	}
	for i, dir := range slices.Backward(absent) {
		mode := fs.FileMode(0o755)
		if i == 0 {
			mode = madeMode
		}
		if err := os.Mkdir(dir, mode); err == nil {
			p.made = slices.Insert(p.made, 0, dir)
			_ = os.Chmod(dir, mode) // whatever the umask, which would otherwise keep a group out
		} else if !errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("cannot make the mount point: %w", err)
		}
	}
	return nil
}

// removeMadeDirs leaves a directory that someone else has put to use in the meantime.
func (p *mountPoint) removeMadeDirs() error {
	for _, dir := range p.made {
		err := unix.Rmdir(dir)
		if err != nil && !errors.Is(err, unix.ENOTEMPTY) && !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("cannot remove %s: %w", dir, err)
		}
	}
	return nil
}

func detach(path string) error {
	err := unix.Unmount(path, unix.MNT_DETACH)
	if errors.Is(err, unix.EPERM) {
		var said []byte
		if said, err = exec.Command(fusermount(), "-u", "-z", path).CombinedOutput(); err != nil {
			err = fmt.Errorf("%w: %s", err, bytes.TrimSpace(said))
		}
	}
	if err != nil {
		return fmt.Errorf("cannot unmount %s: %w", path, err)
	}
	return nil
}

// fusermount returns the helper through which an ordinary user mounts, or "" if there is none.
func fusermount() string {
	for _, name := range []string{"fusermount3", "/bin/fusermount3", "fusermount", "/bin/fusermount"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}
