package procfs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"
)

// cannotMount gives up the mount point.
func (p *mountPoint) cannotMount(err error, options Options) error {
	return errors.Join(fmt.Errorf("%w %s: %w", ErrCannotMount, p.path, explainMountFailure(err, options.Group != nil)), p.removeMadeDirs())
}

// explainMountFailure finds the cause, which go-fuse loses when it falls back to fusermount.
func explainMountFailure(err error, hasGroup bool) error {
	device, openErr := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	switch {
	case errors.Is(openErr, fs.ErrPermission):
		return fmt.Errorf("%w; let this user open it (chmod 666 /dev/fuse is the usual mode), or run as root", openErr)
	case openErr != nil:
		return fmt.Errorf("%w; load the fuse module or, in a container, add --device /dev/fuse", openErr)
	}
	_ = device.Close()
	switch {
	case os.Geteuid() == 0:
		return errors.New("even root may not mount here; in a container, add --cap-add SYS_ADMIN")
	case checkFusermount() != nil:
		return checkFusermount()
	case hasGroup && !usersMayShare():
		return errors.New("an ordinary user can let a group in only if /etc/fuse.conf has the line user_allow_other")
	}
	return fmt.Errorf("%s; the mount point must be a directory that this user may write to", strings.TrimSpace(err.Error()))
}

func checkFusermount() error {
	helper, err := os.Stat(cmp.Or(fusermount(), "/bin/fusermount3"))
	restricted, _ := unix.PrctlRetInt(unix.PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)
	switch {
	case err != nil:
		return errors.New("an ordinary user needs fusermount3; install the package fuse3")
	case fusermount() == "":
		return errors.New("this user may not run fusermount3; join its group, or give it the usual mode of 4755")
	case helper.Mode()&fs.ModeSetuid == 0:
		return errors.New("fusermount3 is not setuid; give it the usual mode of 4755")
	case restricted == 1:
		return errors.New("fusermount3 cannot gain its privilege under no_new_privs; turn that off, or run as root")
	}
	return nil
}

func usersMayShare() bool {
	conf, _ := os.ReadFile("/etc/fuse.conf")
	return regexp.MustCompile(`(?m)^\s*user_allow_other\s*$`).Match(conf)
}
