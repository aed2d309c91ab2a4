package sandbox

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/sandbox/modtools"
)

// StandIns are the programs that this one acts as inside the sandbox.
func StandIns() []string { return modtools.Names() }

func symlinkAll(dir, program string, names []string) error {
	for _, name := range names {
		if err := os.Symlink(program, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// hideHostTools hides the machine's own tools wherever a script might name them.
func hideHostTools(program string) error {
	dirs := append(filepath.SplitList(os.Getenv("PATH")), "/sbin", "/usr/sbin", "/usr/local/sbin", "/bin", "/usr/bin", "/usr/local/bin")
	var seen []string
	for _, dir := range dirs {
		dir, err := filepath.EvalSymlinks(dir)
		if err != nil || !filepath.IsAbs(dir) || slices.Contains(seen, dir) {
			continue
		}
		seen = append(seen, dir)
		for _, name := range StandIns() {
			path := filepath.Join(dir, name)
			if info, err := os.Lstat(path); err != nil || info.IsDir() {
				continue
			}
			if err := bindOver(path, program); err != nil {
				return err
			}
		}
	}
	return nil
}

// bindOver mounts a file on path itself, even if that is a link: modprobe is one to kmod or BusyBox,
// whose other uses must go on working.
func bindOver(path, with string) error {
	target, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		err = unix.Mount(with, fmt.Sprintf("/proc/self/fd/%d", target), "", unix.MS_BIND, "")
		_ = unix.Close(target)
	}
	if err != nil {
		return fmt.Errorf("cannot cover %s: %w", path, err)
	}
	return nil
}

// addMissingTools makes /sbin/modprobe and the like exist on a machine that has none, by a
// read-only overlay. Where that cannot be done they stay absent, which harms nothing.
func addMissingTools(work workDir, program string) {
	missing := make(map[string][]string)
	for _, name := range StandIns() {
		for _, dir := range modtools.Dirs(name) {
			dir, err := filepath.EvalSymlinks(dir)
			if _, absent := os.Lstat(filepath.Join(dir, name)); err == nil && absent != nil && !slices.Contains(missing[dir], name) {
				missing[dir] = append(missing[dir], name)
			}
		}
	}
	for dir, names := range missing {
		layer, err := os.MkdirTemp(string(work), "layer")
		if err == nil && os.Chmod(layer, 0o755) == nil && symlinkAll(layer, program, names) == nil {
			overlay(layer, dir)
		}
	}
}

// overlay leaves alone a folder with mounts inside, which it would hide.
func overlay(layer, dir string) {
	inside, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	if err == nil && !slices.ContainsFunc(inside, func(m *mountinfo.Info) bool { return m.Mountpoint != dir }) {
		_ = unix.Mount("krpingd", dir, "overlay", unix.MS_RDONLY, "lowerdir="+layer+":"+dir)
	}
}
