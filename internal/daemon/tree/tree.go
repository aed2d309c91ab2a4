// Package tree lays out the files that the daemon mounts.
package tree

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"syscall"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/daemon/metrics"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/tool"
	"github.com/krpingd/krpingd/procfs"
)

// Config is what the tree shows.
type Config struct {
	Log      *kmsg.Log
	Sessions *session.Table
	Adapters *devices.Adapters
	Guard    *guard.Guard
	Metrics  *metrics.Metrics
	Daemon   Daemon
	// OwnFiles is as in [tool.Host].
	OwnFiles map[string]string
}

// A Daemon is what a tree shows besides its sessions.
type Daemon interface {
	// Mesh returns nil if there is none.
	Mesh() *attach.Mesh
	// StartFile lists its lines, and Reload reads it again.
	StartFile() []byte
	Reload(ctx context.Context) error
	// SocketName is empty if the daemon has no socket. ServeCommand serves one connection of another command.
	SocketName() string
	ServeCommand(user session.User, stream io.ReadWriteCloser)
}

// Status is what krpingd status shows.
func (c Config) Status() attach.Status {
	status := attach.Status{PID: os.Getpid(), Sessions: []session.Result{}, Mesh: c.Daemon.Mesh()}
	for _, s := range c.Sessions.Live("") {
		status.Sessions = append(status.Sessions, s.Result())
	}
	return status
}

// Host returns where the tree's sessions run.
func (c Config) Host() tool.Host {
	return tool.Host{Sessions: c.Sessions, Guard: c.Guard, Devices: c.Adapters.Set, Adapters: c.Adapters, OwnFiles: c.OwnFiles}
}

type tree struct{ Config }

// New returns the root of the tree.
func New(config Config) procfs.Dir {
	t := tree{config}
	files := map[string]procfs.Node{
		"metrics":  procfs.File{Snapshot: t.Metrics.Text},
		"dat":      t.datDir(),
		"devices":  procfs.File{Snapshot: func() []byte { return host.Listing(t.Adapters.Set) }},
		"mesh":     procfs.File{Snapshot: t.meshListing},
		"start":    t.startFile(),
		"kmsg":     logFile(t.Log.Ring),
		"debug":    t.debugFile(),
		"results":  t.resultsFile(),
		"sessions": t.sessionsDir(),
		".usage":   procfs.File{Snapshot: usage},
		".exec":    t.execDir(),
	}
	for _, program := range tool.Programs() {
		files[program.Name] = programFile(t.Host(), program)
	}
	t.Log.Trace("Kdapltest Module Loaded - major 0") // its file is a plain one, and no device
	root := procfs.FixedDir(files)
	root.Lookup = func(name string) procfs.Node {
		if node := files[name]; node != nil {
			return node
		}
		return t.unlisted(name)
	}
	return root
}

// unlisted returns the entries through which other commands reach the daemon. A program that copies the tree must not open them.
func (t tree) unlisted(name string) procfs.Node {
	switch socket := t.Daemon.SocketName(); {
	case name == attach.SocketLink && socket != "":
		return procfs.Link(socket)
	case name == attach.StreamFile:
		return procfs.Stream(func(ctx context.Context, conn io.ReadWriteCloser) {
			t.Daemon.ServeCommand(session.User(procfs.Writer(ctx)), conn)
		})
	}
	return nil
}

// meshListing has one line for each probe of the mesh. It leaves out what is not known.
func (t tree) meshListing() (text []byte) {
	for _, p := range cmp.Or(t.Daemon.Mesh(), new(attach.Mesh)).Probes {
		state := "down"
		if p.IsUp {
			state = "up"
		} else if p.Cause == "" {
			state = "starting"
		}
		text = fmt.Appendf(text, "%s device=%s state=%s", devices.Field(p.Peer), devices.Field(p.Device), state)
		for _, field := range []struct {
			isKnown bool
			text    string
		}{
			{p.Addr.IsValid(), fmt.Sprint(" addr=", p.Addr)}, {p.LatencyUS > 0, fmt.Sprintf(" latency_us=%.2f", p.LatencyUS)},
			{p.Gbps > 0, fmt.Sprintf(" gbps=%.4g", p.Gbps)}, {p.Cause != "", fmt.Sprintf(" cause=%s error=%q", p.Cause, p.Error)},
		} {
			if field.isKnown {
				text = append(text, field.text...)
			}
		}
		text = append(text, '\n')
	}
	return text
}

func programFile(tools tool.Host, program tool.Program) procfs.File {
	run := func(ctx context.Context, command string) error { return tools.Write(ctx, program, command) }
	return procfs.File{
		Snapshot: func() []byte { return tools.Stats(program) }, Write: skippingComments(run), Shared: true,
		TooLong: func(ctx context.Context, start string) { _ = run(ctx, start) }, // which refuses it
		Cut:     func(ctx context.Context, start string) { tools.RefuseCut(ctx, program, start) },
	}
}

type writeFunc = func(ctx context.Context, line string) error

// comment starts at a # that begins a word. Elsewhere one may be part of a name.
var comment = regexp.MustCompile(`(^|[\s\p{Zs}]+)#.*`)

func skippingComments(write writeFunc) writeFunc {
	return func(ctx context.Context, line string) error {
		command := comment.ReplaceAllString(line, "")
		if command == "" && line != "" {
			return nil
		}
		return write(ctx, command)
	}
}

func logFile(ring *kmsg.Ring) procfs.File {
	return procfs.File{Follow: func() procfs.Growing { return ring.View() }}
}

func (t tree) debugFile() procfs.File {
	return procfs.File{
		Snapshot: func() []byte {
			if t.Log.Debug.Load() {
				return []byte("1\n")
			}
			return []byte("0\n")
		},
		Write: skippingComments(func(_ context.Context, word string) error {
			if word != "0" && word != "1" {
				return t.badWord("debug", word, "0 or 1")
			}
			t.Log.Debug.Store(word == "1")
			return nil
		}),
	}
}

func (t tree) startFile() procfs.File {
	return procfs.File{Snapshot: t.Daemon.StartFile, Write: skippingComments(func(ctx context.Context, word string) error {
		if word != "reload" {
			return t.badWord("start", word, "reload")
		}
		if err := t.Daemon.Reload(context.WithoutCancel(ctx)); err != nil {
			return t.refuse(cmp.Or(errno.Of(err), unix.EINVAL), "the reload failed: "+err.Error())
		}
		return nil
	})}
}

func (t tree) badWord(file, word, valid string) error {
	return t.refuse(unix.EINVAL, fmt.Sprintf("%s takes %s, not %q", file, valid, word))
}

// refuse logs the reason too, because some shells print none.
func (t tree) refuse(code syscall.Errno, why string) error {
	t.Log.Add(zerolog.WarnLevel, 0, "krpingd: "+why)
	return errno.New(code, why)
}
