package procfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// madeMode marks a mount point that a server made, so that the next can remove it if this one is killed.
const madeMode = fs.ModeSticky | 0o700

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
