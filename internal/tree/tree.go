// Package tree lays out the files that the daemon mounts.
package tree

import (
	"context"
	"fmt"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/errno"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tools"
	"github.com/krpingd/krpingd/procfs"
)

type tree struct {
	tools.Krping
	log *kmsg.Log
}

// New returns the root of the tree.
func New(log *kmsg.Log, sessions *session.Table, set *devices.Set) procfs.Dir {
	t := tree{Krping: tools.Krping{Sessions: sessions, Devices: set}, log: log}
	return procfs.FixedDir(map[string]procfs.Node{
		"krping": procfs.File{
			Snapshot: t.Stats, Write: t.Run,
			TooLong: func(start string) { _ = t.Run(context.Background(), start) }, // which refuses it
		},
		"devices":  procfs.File{Snapshot: set.Listing},
		"kmsg":     logFile(log.Ring),
		"debug":    t.debugFile(),
		"results":  t.resultsFile(),
		"sessions": t.sessionsDir(),
		".exec":    t.execDir(),
	})
}

func logFile(ring *kmsg.Ring) procfs.File {
	return procfs.File{Follow: func() procfs.Growing { return ring.View() }}
}

func (t tree) debugFile() procfs.File {
	return procfs.File{
		Snapshot: func() []byte {
			if t.log.Debug.Load() {
				return []byte("1\n")
			}
			return []byte("0\n")
		},
		Write: func(_ context.Context, word string) error {
			if word != "0" && word != "1" {
				return t.badWord("debug", word, "0 or 1")
			}
			t.log.Debug.Store(word == "1")
			return nil
		},
	}
}

// badWord logs the reason too, because some shells print none.
func (t tree) badWord(file, word, valid string) error {
	text := fmt.Sprintf("%s takes %s, not %q", file, valid, word)
	t.log.Add(zerolog.WarnLevel, 0, "krpingd: "+text)
	return errno.New(unix.EINVAL, text)
}
