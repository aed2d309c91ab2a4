package tool

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/checks"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/internal/tool/dapltest"
	"github.com/krpingd/krpingd/internal/tool/dtest"
	"github.com/krpingd/krpingd/internal/tool/perftest"
	"github.com/krpingd/krpingd/internal/tool/ping"
	"github.com/krpingd/krpingd/internal/tool/rping"
)

// These name the module's own file, and the file of the doctor.
const (
	KrpingName = "krping"
	DoctorName = "doctor"
)

// A Program is one test tool. Its file, its command, its links and its man page all come from this.
type Program struct {
	// Name is that of its file, and the tool in its results. Command is the one that runs it with no mount.
	Name, Command string
	// Links are the names under which krpingd acts as Command. The packages keep them off the PATH, since
	// other packages own those names, apart from OwnLink.
	Links   []string
	OwnLink string
	// LinksNeedNIC says that the links never use a software device unless it is named, since the originals fail with no NIC.
	LinksNeedNIC bool
	// LinkPrefix, if set, makes the rest of a link's name the first argument.
	LinkPrefix string
	// Summary is one line, and Usage describes the arguments. HelpFlags ask for that, as the only argument.
	Summary   string
	Usage     func() string
	HelpFlags []string
	// Pages has the text of the original's that each flag prints, as the only argument.
	Pages    map[string]string
	Statuses Statuses

	// TakesOptionString says that a command is options with commas between them, and not words.
	TakesOptionString bool
	// IsCheck marks the doctor and fabric. They have commands of their own, and only their files come from this table.
	// A line of such a file may have quotes.
	IsCheck bool
	// UsesAdapters says that it needs dat.conf to be read.
	UsesAdapters bool
	// ExactOutput says that its command must add no line to the output of a pass.
	ExactOutput bool

	// parse returns the options that it understood even of a bad command.
	parse func(h Host, user session.User, args []string) (session.Job, harness.Options, error)
	// appendStats adds the line of the live session at a position, which counts from 1.
	appendStats func(text []byte, position int, s *session.Session) []byte
}

// Statuses are the exit statuses of a command that has not passed.
type Statuses struct{ Failed, BadCommand, Stopped int }

// Programs is the table of tools.
func Programs() []Program {
	usual := Statuses{Failed: 1, BadCommand: 2, Stopped: 130}
	return []Program{
		{
			Name: KrpingName, Command: "run", Summary: "Run one krping session, with no mount", Usage: ping.Usage,
			Statuses: usual, TakesOptionString: true, parse: onVerbs(ping.Parse), appendStats: appendModuleStats,
		},
		{
			Name: "rping", Command: "rping", Links: []string{"rping"}, LinksNeedNIC: true,
			Summary: "Run one rping, with no mount", Usage: rping.Usage,
			Statuses:    Statuses{Failed: 255, BadCommand: 22, Stopped: 130},
			ExactOutput: true, parse: onVerbs(rping.Parse), appendStats: appendStats,
		},
		{
			Name: "perftest", Command: "perftest", Links: perftest.Programs(), LinksNeedNIC: true, LinkPrefix: perftest.Prefix,
			Summary: "Run one of perftest's ib_TEST programs, with no mount", Usage: perftest.Usage,
			Statuses:    Statuses{Failed: 1, BadCommand: 1, Stopped: 130},
			ExactOutput: true, parse: parsePerftest, appendStats: appendStats,
		},
		{
			Name: "kdapltest", Command: "kdapltest", Links: []string{"dapltest"}, OwnLink: "kdapltest",
			Summary: "Run one kdapltest, with no mount", Usage: dapltest.Usage, HelpFlags: []string{"-h", "-U"},
			Statuses: usual, UsesAdapters: true, parse: onDAPL(dapltest.Parse), appendStats: appendStats,
		},
		{
			Name: "dtest", Command: "dtest", Links: []string{"dtest"},
			Summary: "Run one dtest, with no mount", Usage: dtest.Usage, HelpFlags: []string{"-h"}, Pages: map[string]string{"-U": dtest.UsagePage},
			Statuses: usual, UsesAdapters: true, parse: onDAPL(dtest.Parse), appendStats: appendStats,
		},
		{Name: DoctorName, IsCheck: true, parse: asCheck(checks.ParseDoctor), appendStats: appendStats},
		{Name: "fabric", IsCheck: true, parse: asCheck(checks.ParseFabric), appendStats: appendStats},
	}
}

// Named returns the program whose file has that name.
func Named(name string) (Program, bool) {
	return find(func(p Program) bool { return p.Name == name })
}

// Linked returns the program that a link with that name stands for.
func Linked(name string) (Program, bool) {
	return find(func(p Program) bool { return slices.Contains(p.Links, name) || name != "" && name == p.OwnLink })
}

// LinkArgs returns the command line that one of its links stands for.
func (p Program) LinkArgs(link string, args []string) []string {
	if first, has := strings.CutPrefix(link, p.LinkPrefix); has && p.LinkPrefix != "" {
		return slices.Concat([]string{p.Command, first}, args)
	}
	return slices.Concat([]string{p.Command}, args)
}

func find(matches func(Program) bool) (Program, bool) {
	for _, p := range Programs() {
		if matches(p) {
			return p, true
		}
	}
	return Program{}, false
}

type parser = func(Host, session.User, []string) (session.Job, harness.Options, error)

func onVerbs(parse func(ping.Env, []string) (session.Job, harness.Options, error)) parser {
	return func(h Host, _ session.User, args []string) (session.Job, harness.Options, error) {
		return parse(ping.Env{Devices: h.Devices, Guard: h.Guard}, args)
	}
}

func asCheck(parse func(checks.Env, []string) (session.Job, harness.Options, error)) parser {
	return func(h Host, user session.User, args []string) (session.Job, harness.Options, error) {
		return parse(checks.Env{Prober: h.Prober(user), IsGuest: user.IsGuest(), CheckOutput: h.checkOutput}, args)
	}
}

func parsePerftest(h Host, user session.User, args []string) (session.Job, harness.Options, error) {
	return perftest.Parse(perftest.Env{Devices: h.Devices, Guard: h.Guard, FileWriter: h.fileWriter(user)}, args)
}

func onDAPL(parse func(dapl.Env, []string) (session.Job, harness.Options, error)) parser {
	return func(h Host, user session.User, args []string) (session.Job, harness.Options, error) {
		return parse(dapl.Env{
			Registry: h.Adapters.Registry, Default: h.Adapters.Default, ExplainUnknown: h.Adapters.ExplainUnknown, IsSoftware: h.Devices.IsSoftware,
			Guard: h.Guard, ReadFile: h.fileReader(user),
		}, args)
	}
}

func appendStats(text []byte, _ int, s *session.Session) []byte {
	p := s.Progress()
	return fmt.Appendf(text, "%d %s %s %s %s %d %v\n",
		s.ID(), cmp.Or(p.Role, "-"), cmp.Or(p.Test, "-"), p.State, cmp.Or(p.Device, "-"), p.Iterations, p.Counters)
}

// appendModuleStats has the form of the module's /proc/krping.
func appendModuleStats(text []byte, position int, s *session.Session) []byte {
	p := s.Progress()
	if p.Device == "" || !p.Peer.IsValid() {
		return fmt.Appendf(text, "%d listen\n", position)
	}
	return fmt.Appendf(text, "%d-%s %v\n", position, p.Device, p.Counters)
}
