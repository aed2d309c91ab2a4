package tree

// The files behind krpingd run --attach. Package attach describes them.

import (
	"context"
	"encoding/json"
	"strconv"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
	"github.com/krpingd/krpingd/procfs"
)

const (
	// Past maxUnread events a session waits for its reader, as it would for a terminal. After readLimit of that, its lines are dropped.
	maxUnread, readLimit = 4096, 5 * time.Second
	// maxAttachments is for those that are over and not yet read, too.
	maxAttachments = 1024
)

// An attachment holds the events of one session until its command has read them.
type attachment struct {
	// read wakes a line that waits for room.
	read chan struct{}

	mu      sync.Mutex
	session *session.Session
	// first is the number of events[0].
	first            int
	events           []attach.Event
	isOver, isLosing bool
}

func (a *attachment) add(e attach.Event) (isAdded bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// The rest is room for the end of the session itself.
	if a.isOver || len(a.events) >= maxUnread && e.Level <= zerolog.InfoLevel && (e.Result == nil || e.Result.Parent != 0) || len(a.events) >= 2*maxUnread {
		return a.isOver || a.isLosing
	}
	a.events = append(a.events, e)
	return true
}

func (a *attachment) await(e attach.Event) {
	for !a.add(e) {
		select {
		case <-a.read:
		case <-time.After(readLimit):
			a.mu.Lock()
			a.isLosing, a.events = true, append(a.events, attach.Event{Level: zerolog.WarnLevel, Line: "krpingd: lines are left out here, since they were not read"})
			a.mu.Unlock()
		}
	}
}

func (a *attachment) Log(level zerolog.Level, line string) {
	a.await(attach.Event{Level: level, Line: line})
}

func (a *attachment) Finished(s *session.Session) { a.await(attach.Event{Result: new(s.Result())}) }

// output drops the events before next. It reports whether the command has had all that there will be.
func (a *attachment) output(next int) (text []byte, isDone bool) {
	a.mu.Lock()
	seen := min(max(next-a.first, 0), len(a.events))
	a.first, a.events, a.isLosing = a.first+seen, a.events[seen:], a.isLosing && seen == 0
	out, s, isOver := attach.Output{Events: a.events}, a.session, a.isOver
	a.mu.Unlock()
	select {
	case a.read <- struct{}{}:
	default:
	}
	if s != nil {
		out.Now = new(s.Result())
	}
	text, _ = json.Marshal(out) // as a result's line is
	return text, isOver && len(out.Events) == 0
}

type attachments struct {
	host    tool.Host
	mu      sync.Mutex
	byToken map[string]*attachment
}

func (all *attachments) get(token string) *attachment {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.byToken[token]
}

func (all *attachments) forget(token string) {
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(all.byToken, token)
}

func (all *attachments) open(token string) (*attachment, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byToken[token] != nil || len(all.byToken) >= maxAttachments {
		return nil, unix.EAGAIN
	}
	all.byToken[token] = &attachment{read: make(chan struct{}, 1)}
	return all.byToken[token], nil
}

func (all *attachments) run(ctx context.Context, token, line string) error {
	a, err := all.open(token)
	if err != nil {
		return err
	}
	program, _ := tool.Named(tool.KrpingName)
	command := all.host.Parse(program, line, session.User(procfs.Writer(ctx)))
	s := command.StartTapped(a)
	a.mu.Lock()
	a.session = s
	a.mu.Unlock()
	err = tool.WaitForWriter(ctx, s, command.Background)
	a.mu.Lock()
	a.isOver = true
	a.mu.Unlock()
	if ctx.Err() != nil { // so nobody is left to read
		all.forget(token)
	} else {
		time.AfterFunc(time.Minute, func() { all.forget(token) })
	}
	return err
}

func (all *attachments) stop(ctx context.Context, token, why string) error {
	a := all.get(token)
	if a == nil {
		return unix.ENOENT
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.session == nil || !session.User(procfs.Writer(ctx)).MayControl(a.session) {
		return unix.EACCES
	}
	a.session.Stop(errno.New(unix.ECANCELED, why))
	return nil
}

func (all *attachments) output(token string, next int) []byte {
	a := all.get(token)
	if a == nil {
		return []byte("{}")
	}
	text, isDone := a.output(next)
	if isDone {
		all.forget(token)
	}
	return text
}

func (t tree) attachDir() procfs.Dir {
	all := &attachments{host: t.Host(), byToken: make(map[string]*attachment)}
	return procfs.Dir{Lookup: func(token string) procfs.Node {
		return procfs.Dir{Lookup: func(name string) procfs.Node {
			switch next, err := strconv.Atoi(name); {
			case name == attach.RunFile:
				return procfs.File{Shared: true, Write: func(ctx context.Context, line string) error { return all.run(ctx, token, line) }}
			case name == attach.StopFile:
				return procfs.File{Shared: true, Write: func(ctx context.Context, why string) error { return all.stop(ctx, token, why) }}
			case err == nil:
				return procfs.File{Snapshot: func() []byte { return all.output(token, next) }}
			}
			return nil
		}}
	}}
}
