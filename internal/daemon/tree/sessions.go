package tree

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/procfs"
)

func (t tree) resultsFile() procfs.File {
	return procfs.File{
		Snapshot: func() (text []byte) {
			for _, s := range t.Sessions.All() {
				text = append(text, s.Result().Line()...)
			}
			return text
		},
		Shared: true,
		Write: skippingComments(func(ctx context.Context, word string) error {
			if word != "clear" {
				return t.badWord("results", word, "clear")
			}
			t.Sessions.Clear(session.User(procfs.Writer(ctx)))
			return nil
		}),
	}
}

func folderName(s *session.Session) string { return strconv.FormatUint(s.ID(), 10) }

func (t tree) sessionsDir() procfs.Dir {
	return procfs.Dir{
		Lookup: func(name string) procfs.Node {
			if t.Sessions.HasName(name) {
				return t.nameLink(name)
			}
			id, _ := strconv.ParseUint(name, 10, 64)
			if s := t.Sessions.ByID(id); s != nil && folderName(s) == name {
				return t.sessionDir(s)
			}
			return nil
		},
		List: func() (names []string) {
			for _, s := range t.Sessions.All() {
				names = append(names, folderName(s))
			}
			return append(names, t.Sessions.Names()...)
		},
	}
}

// nameLink dangles for a reader to whom the name means no session. An error in its place would disturb ls -l and cp -a.
func (t tree) nameLink(name string) procfs.UserLink {
	const noSession = "0"
	return func(uid int) string {
		if s := t.Sessions.ByName(session.User(uid), name); s != nil {
			return folderName(s)
		}
		return noSession
	}
}

func (t tree) sessionDir(s *session.Session) procfs.Dir {
	return procfs.FixedDir(map[string]procfs.Node{
		"result": procfs.File{Snapshot: func() []byte { return s.Result().Line() }},
		"log":    logFile(s.Ring),
		"ctl":    procfs.File{Shared: true, Write: skippingComments(func(ctx context.Context, word string) error { return t.control(ctx, s, word) })},
	})
}

// control leaves the session running if its own writer is interrupted.
func (t tree) control(ctx context.Context, s *session.Session, word string) error {
	switch word {
	case "stop":
		if user := session.User(procfs.Writer(ctx)); !user.MayControl(s) {
			return t.refuse(unix.EACCES, fmt.Sprintf("user %d may not stop session %d, which is another's", user, s.ID()))
		}
		s.Stop(session.ErrStopRequested)
	case "wait":
	default:
		return t.badWord("ctl", word, "stop or wait")
	}
	select {
	case <-s.Done():
	case <-ctx.Done():
		if errors.Is(context.Cause(ctx), procfs.ErrSignaled) {
			return unix.EINTR // success would read as a pass, and a repeat of this write is harmless
		}
		return context.Cause(ctx)
	}
	if word == "stop" {
		return nil
	}
	return s.Err()
}
