package tool

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/internal/tool/dapltest"
	"github.com/krpingd/krpingd/internal/tool/dtest"
)

// A Program is kdapltest or dtest.
type Program struct {
	Name, Summary string
	Usage         func() string
	parse         func(dapl.Env, []string) (session.Job, dapl.Options, error)
}

// Programs returns the DAPL tools.
func Programs() []Program {
	return []Program{
		{"kdapltest", "Run one kdapltest, with no mount", dapltest.Usage, dapltest.Parse},
		{"dtest", "Run one dtest, with no mount", dtest.Usage, dtest.Parse},
	}
}

// DAPL runs the commands of one of the Programs.
type DAPL struct {
	Host
	Program
	Adapters *devices.Adapters
}

// Start implements [Tool].
func (d DAPL) Start(command string, user session.User) (*session.Session, bool) {
	return d.StartWith(strings.Fields(command), command, user)
}

// StartWith is Start for a command that a shell has split.
func (d DAPL) StartWith(args []string, command string, user session.User) (*session.Session, bool) {
	job, options, err := d.parse(d.env(user), args)
	return d.start(session.Spec{Tool: d.Name, Command: command, Name: options.Name, User: user, Job: job}, options.Background, err)
}

// Check implements [Tool].
func (d DAPL) Check(command string) (isServer bool, err error) {
	_, options, err := d.parse(d.env(session.Self()), strings.Fields(command))
	return options.IsServer, cmp.Or(checkLength(command), err)
}

func (d DAPL) env(user session.User) dapl.Env {
	env := dapl.Env{
		Registry: d.Adapters.Registry, Default: d.Adapters.Default, IsSoftware: d.Adapters.Set.IsSoftware, ReadFile: d.readFile,
		Guard: d.Guard,
	}
	if user.IsGuest() {
		env.ReadFile = func(string) ([]byte, error) {
			return nil, errno.New(unix.EACCES, "only the daemon's user may have it read a file: write the arguments themselves")
		}
	}
	return env
}

// readFile keeps a daemon from files that never end, or that make it wait.
func (d DAPL) readFile(name string) ([]byte, error) {
	const most = 64 << 10
	flags := os.O_RDONLY
	if !d.Foreground {
		flags |= unix.O_NONBLOCK
		if !filepath.IsAbs(name) {
			return nil, errors.New("-f needs an absolute path here, since the daemon has a folder of its own")
		}
	}
	file, err := os.OpenFile(name, flags, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err != nil || !d.Foreground && !info.Mode().IsRegular() {
		return nil, cmp.Or(err, fmt.Errorf("%s is not a plain file", name))
	}
	text, err := io.ReadAll(io.LimitReader(file, most+1))
	if len(text) > most {
		return nil, fmt.Errorf("%s is longer than %d KiB", name, most>>10)
	}
	return text, err
}

// Stats implements [Tool].
func (d DAPL) Stats() (text []byte) {
	for _, s := range d.Sessions.Live(d.Name) {
		p := s.Progress()
		text = fmt.Appendf(text, "%d %s %s %s %s %d %v\n",
			s.ID(), cmp.Or(p.Role, "-"), cmp.Or(p.Test, "-"), p.State, cmp.Or(p.Device, "-"), p.Iterations, p.Counters)
	}
	return text
}
