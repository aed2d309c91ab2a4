package daemon

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/daemon/tree"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// A startCommand is one line of the --start file.
type startCommand struct {
	tool.Command
	// text is the line without its comment, and with single blanks.
	text, origin string
}

// ReadStartFile returns no lines for no path.
func ReadStartFile(path string) ([]string, error) {
	if path == "" {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot use --start: %w", err)
	}
	defer func() { _ = file.Close() }()
	lines, err := osutil.ReadLines(file)
	if err != nil {
		return nil, fmt.Errorf("cannot use --start %s: %w", path, err)
	}
	return lines, nil
}

// checkStartLines checks every line, so that a mistake starts nothing.
func checkStartLines(path string, lines []string, host tool.Host) (commands []startCommand, err error) {
	var problems []string
	for i, line := range lines {
		line, _, _ = strings.Cut(strings.ReplaceAll(line, "\u00a0", " "), "#")
		words := strings.Fields(line)
		if len(words) == 0 {
			continue
		}
		program, named := tool.Named(words[0])
		if named {
			line = strings.TrimSpace(line)[len(words[0]):]
		} else {
			program, _ = tool.Named(tool.KrpingName)
		}
		c := startCommand{Command: host.Parse(program, strings.TrimSpace(line), session.Self()), text: strings.Join(words, " "), origin: fmt.Sprintf("%s:%d", path, i+1)}
		if c.Err != nil {
			problems = append(problems, fmt.Sprintf("%s: %v", c.origin, c.Err))
		}
		commands = append(commands, c)
	}
	if problems != nil {
		return nil, errors.New(strings.Join(problems[:min(len(problems), 10)], "; "))
	}
	return commands, nil
}

// startFile is the sessions of the --start file.
type startFile struct {
	// path is absolute, since a detached daemon leaves its folder.
	path   string
	config tree.Config

	// loading is held for the whole of a load, and mu only to read or replace the lines.
	loading, mu sync.Mutex
	lines       []startedLine
}

type startedLine struct {
	text    string
	session *session.Session
}

var errRemoved = errno.New(unix.ECANCELED, "its line has left the start file")

func (f *startFile) current() []startedLine {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.lines
}

func (f *startFile) listing() (text []byte) {
	for _, l := range f.current() {
		text = fmt.Appendf(text, "%d %s %s\n", l.session.ID(), l.session.Progress().State, escape.Line(l.text))
	}
	return text
}

// reload changes nothing if a line is bad.
func (f *startFile) reload(ctx context.Context) error {
	if f.path == "" {
		return errno.New(unix.EINVAL, "the daemon has no --start")
	}
	if info, err := os.Stat(f.path); err == nil && !info.Mode().IsRegular() {
		return errno.Errorf(unix.EINVAL, "%s is not a plain file, and cannot be read again", f.path)
	}
	lines, err := ReadStartFile(f.path)
	if err != nil {
		return err
	}
	commands, err := checkStartLines(f.path, lines, f.config.Host())
	if err != nil {
		return errno.New(unix.EINVAL, err.Error())
	}
	return f.load(ctx, commands, false)
}

// load leaves alone each line that is live or has passed, stops those that are gone, and starts the rest. It waits for each server to
// listen, and for no client, whose peer may be starting too.
func (f *startFile) load(ctx context.Context, commands []startCommand, endsAtError bool) (err error) {
	f.loading.Lock()
	defer f.loading.Unlock()
	old := make(map[string][]*session.Session)
	for _, l := range f.current() {
		if state := l.session.Progress().State; !state.IsFinal() || state == session.Passed {
			old[l.text] = append(old[l.text], l.session)
		}
	}
	lines := make([]startedLine, len(commands))
	for i, c := range commands {
		lines[i].text = c.text
		if kept := old[c.text]; len(kept) > 0 {
			lines[i].session, old[c.text] = kept[0], kept[1:]
		}
	}
	removed := slices.Concat(slices.Collect(maps.Values(old))...)
	for _, s := range removed {
		s.Stop(errRemoved)
	}
	for _, s := range removed { // which frees their ports
		<-s.Done()
	}
	var names []string
	for i, c := range commands {
		names = append(names, c.Name)
		if lines[i].session != nil {
			continue
		}
		lines[i].session = c.Start()
		if !c.IsServer {
			continue
		}
		if failure := lines[i].session.Wait(ctx, true); failure != nil && err == nil {
			err = fmt.Errorf("%s: %w", c.origin, failure)
		}
		if err != nil && endsAtError {
			return err
		}
	}
	f.config.Sessions.SetStanding(names)
	f.config.Metrics.SetStanding(names)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lines = lines
	return err
}
