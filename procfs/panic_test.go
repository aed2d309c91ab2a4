package procfs

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

type hookedContent struct {
	*strings.Reader
	hook func(name string)
}

func (c hookedContent) Size() int64 {
	c.hook("Size")
	return c.Reader.Size()
}

func (c hookedContent) ReadAt(into []byte, offset int64) (int, error) {
	if len(into) > 1 { // an open reads one byte
		c.hook("ReadAt")
	}
	return c.Reader.ReadAt(into, offset)
}

func TestAPanicFailsOnlyItsSystemCall(t *testing.T) {
	testenv.NeedFUSE(t)
	var panicsIn atomic.Value
	hook := func(name string) {
		if panicsIn.Load() == name {
			panic("in " + name)
		}
	}
	files := FixedDir(map[string]Node{
		"plain": File{
			Snapshot: func() []byte { hook("Snapshot"); return []byte("text") },
			Write:    func(context.Context, string) error { hook("Write"); return nil },
			TooLong:  func(context.Context, string) { hook("TooLong") },
		},
		"growing": File{Follow: func() Growing { hook("Follow"); return hookedContent{strings.NewReader("text"), hook} }},
	})
	server, err := Mount(t.TempDir(), Dir{
		Lookup: func(name string) Node { hook("Lookup"); return files.Lookup(name) },
		List:   func() []string { hook("List"); return files.List() },
	}, Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)

	read := func(name string) func() error {
		return func() error {
			_, err := os.ReadFile(filepath.Join(server.Dir(), name))
			return err
		}
	}
	write := func(size int) func() error {
		return func() error { return os.WriteFile(filepath.Join(server.Dir(), "plain"), make([]byte, size), 0) }
	}
	list := func() error {
		_, err := os.ReadDir(server.Dir())
		return err
	}
	for name, call := range map[string]func() error{
		"Lookup": read("plain"), "List": list, "Snapshot": read("plain"), "Write": write(1), "TooLong": write(MaxCommand),
		"Follow": read("growing"), "Size": read("growing"), "ReadAt": read("growing"),
	} {
		panicsIn.Store(name)
		testenv.Fails(t, call(), unix.EIO)
		panicsIn.Store("nothing")
		for _, call := range []func() error{list, read("plain"), read("growing"), write(1)} {
			testenv.Must(t, call())
		}
	}
}
