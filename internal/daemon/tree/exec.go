package tree

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/tool"
	"github.com/krpingd/krpingd/procfs"
)

// execDir has the state behind the modprobe and dmesg of `krpingd exec`. It lives in the daemon so
// that it lasts from one attached command to the next. Only that command uses it.
func (t tree) execDir() procfs.Dir {
	var unloaded atomic.Bool
	inUse := func() int { return len(t.Sessions.Live(tool.KrpingName)) }
	debugAtStart := t.Log.Debug.Load()
	return procfs.FixedDir(map[string]procfs.Node{
		"module": procfs.File{
			// The number of users, or nothing while the module is unloaded.
			Snapshot: func() []byte {
				if users := inUse(); users > 0 || !unloaded.Load() {
					return fmt.Appendln(nil, users)
				}
				return nil
			},
			Write: func(_ context.Context, word string) error {
				switch {
				case word != "load" && word != "unload":
					return t.badWord("module", word, "load or unload")
				case word == "unload" && inUse() > 0:
					return unix.EBUSY
				case word == "unload":
					t.Log.Debug.Store(debugAtStart)
				}
				unloaded.Store(word == "unload")
				return nil
			},
		},
		// What a script writes to /dev/kmsg, as a rule to mark its place in the log.
		"kmsg": procfs.File{Write: func(_ context.Context, line string) error {
			if priority, text, found := strings.Cut(line, ">"); found && strings.TrimRight(priority, "0123456789") == "<" {
				line = text
			}
			t.Log.Add(zerolog.InfoLevel, 0, line)
			return nil
		}},
		"dmesg": procfs.File{
			Snapshot: t.Log.Ring.Records,
			// The number of the first line to keep.
			Write: func(_ context.Context, word string) error {
				line, err := strconv.ParseInt(word, 10, 64)
				if err != nil {
					return t.badWord("dmesg", word, "a line number")
				}
				t.Log.Ring.ClearBefore(line)
				return nil
			},
		},
	})
}
