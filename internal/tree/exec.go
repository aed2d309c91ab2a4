package tree

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/procfs"
)

// execDir has the state behind the modprobe and dmesg of `krpingd exec`. It lives in the daemon so
// that it lasts from one attached command to the next. Package standin is its only user.
func (t tree) execDir() procfs.Dir {
	var unloaded atomic.Bool
	debugAtStart := t.log.Debug.Load()
	return procfs.FixedDir(map[string]procfs.Node{
		"module": procfs.File{
			// The number of users, or nothing while the module is unloaded.
			Snapshot: func() []byte {
				if users := t.InUse(); users > 0 || !unloaded.Load() {
					return fmt.Appendln(nil, users)
				}
				return nil
			},
			Write: func(_ context.Context, word string) error {
				switch {
				case word != "load" && word != "unload":
					return t.badWord("module", word, "load or unload")
				case word == "unload" && t.InUse() > 0:
					return unix.EBUSY
				case word == "unload":
					t.log.Debug.Store(debugAtStart)
				}
				unloaded.Store(word == "unload")
				return nil
			},
		},
		"dmesg": procfs.File{
			Snapshot: t.log.Ring.Records,
			// The number of the first line to keep.
			Write: func(_ context.Context, word string) error {
				line, err := strconv.ParseInt(word, 10, 64)
				if err != nil {
					return t.badWord("dmesg", word, "a line number")
				}
				t.log.Ring.ClearBefore(line)
				return nil
			},
		},
	})
}
