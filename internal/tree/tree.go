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

// New returns the root of the tree.
func New(log *kmsg.Log, sessions *session.Table, set *devices.Set) procfs.Dir {
	krping := tools.Krping{Sessions: sessions, Devices: set}
	return procfs.FixedDir(map[string]procfs.Node{
		"krping": procfs.File{
			Snapshot: krping.Stats, Write: krping.Run,
			TooLong: func(string) { _ = krping.Refuse(errTooLong) },
		},
		"devices": procfs.File{Snapshot: set.Listing},
		"kmsg":    logFile(log.Ring),
		"debug":   debugFile(log),
	})
}

var errTooLong = errno.Errorf(unix.E2BIG, "a command must be shorter than %d bytes", procfs.MaxCommand)

func logFile(ring *kmsg.Ring) procfs.File {
	return procfs.File{Follow: func() procfs.Growing { return ring.View() }}
}

func debugFile(log *kmsg.Log) procfs.File {
	return procfs.File{
		Snapshot: func() []byte {
			if log.Debug.Load() {
				return []byte("1\n")
			}
			return []byte("0\n")
		},
		Write: func(_ context.Context, word string) error {
			if word != "0" && word != "1" {
				return badWord(log, "debug", word, "0 or 1")
			}
			log.Debug.Store(word == "1")
			return nil
		},
	}
}

// badWord logs the reason too, because some shells print none.
func badWord(log *kmsg.Log, file, word, valid string) error {
	text := fmt.Sprintf("%s takes %s, not %q", file, valid, word)
	log.Add(zerolog.WarnLevel, 0, "krpingd: "+text)
	return errno.New(unix.EINVAL, text)
}
