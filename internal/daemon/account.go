package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
)

// lookUpGroup takes a name or a number, and returns nil for neither.
func lookUpGroup(name string) (*int, error) {
	if name == "" {
		return nil, nil
	}
	group, err := user.LookupGroup(name)
	if err == nil {
		name = group.Gid
	}
	id, notNumber := strconv.ParseUint(name, 10, 31)
	if notNumber != nil {
		return nil, fmt.Errorf("cannot use --group: %w", cmp.Or(err, notNumber))
	}
	return new(int(id)), nil
}

// An account is whom a daemon becomes once it has mounted.
type account struct {
	uid, gid int
	groups   []int
}

func lookUpAccount(name string) (*account, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("only root can use --user")
	}
	found, err := user.Lookup(name)
	if _, notNumber := strconv.Atoi(name); err != nil && notNumber == nil {
		found, err = user.LookupId(name)
	}
	var groups []string
	if err == nil {
		groups, err = found.GroupIds()
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use --user: %w", err)
	}
	number := func(id string) int {
		n, _ := strconv.Atoi(id) // on Linux each is one
		return n
	}
	a := &account{uid: number(found.Uid), gid: number(found.Gid)}
	for _, id := range groups {
		a.groups = append(a.groups, number(id))
	}
	if id, has := heldProcGroup(); has {
		a.groups = append(a.groups, id)
	}
	return a, nil
}

// heldProcGroup returns the group to which hidepid still shows other users' processes, if this one has been given
// it, as by SupplementaryGroups=. Without it the daemon cannot tell which signal a writer has.
func heldProcGroup() (id int, has bool) {
	mounts, _ := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != "/proc", false })
	held, _ := os.Getgroups()
	for _, mount := range mounts {
		_, rest, _ := strings.Cut(mount.VFSOptions, "gid=")
		_, err := fmt.Sscanf(rest, "%d", &id)
		has = err == nil && slices.Contains(held, id)
	}
	return id, has
}

// tryToRun learns, while this process is still root, whether the account may run a krpingd.
func (a *account) tryToRun(program string) error {
	credential := &syscall.Credential{Uid: uint32(a.uid), Gid: uint32(a.gid)}
	for _, id := range a.groups {
		credential.Groups = append(credential.Groups, uint32(id))
	}
	trial := &exec.Cmd{Path: program, Args: []string{"krpingd", "--version"}, Env: []string{}, SysProcAttr: &syscall.SysProcAttr{Credential: credential}}
	if err := trial.Run(); errors.Is(err, syscall.EACCES) {
		return fmt.Errorf("user %d may not run this program: give it the usual mode of 755", a.uid)
	}
	return nil // whatever else is wrong, the real attempt tells better
}

// become takes every capability from every thread, for good.
func (a *account) become() error {
	err := syscall.Setgroups(a.groups)
	if err == nil {
		err = syscall.Setgid(a.gid)
	}
	if err == nil { // or the process would be the user with root's groups, and unable to clean up
		err = syscall.Setuid(a.uid)
	}
	if err != nil {
		return fmt.Errorf("cannot become user %d: %w", a.uid, err)
	}
	return nil
}

// GiveTo makes a new log file the user's. logrotate then does the same with the next, which the daemon must open by itself.
func GiveTo(name string, file *os.File) {
	if a, err := lookUpAccount(name); err == nil { // HandOver reports a bad one
		_ = file.Chown(a.uid, -1) // not every file system has owners
	}
}
