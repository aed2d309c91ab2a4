package procfs

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestNamesThatAreGoneAreLetGo(t *testing.T) {
	t.Run("listed", func(t *testing.T) { testPassingNames(t, func() []string { return nil }) })
	t.Run("with every name and no list", func(t *testing.T) { testPassingNames(t, nil) })
}

func testPassingNames(t *testing.T, list func() []string) {
	testenv.NeedFUSE(t)
	var present atomic.Int64
	var held atomic.Int64
	server, err := Mount(t.TempDir(), FixedDir(map[string]Node{"passing": Dir{
		List: list,
		Lookup: func(name string) Node {
			if list != nil && name != fmt.Sprint(present.Load()) {
				return nil
			}
			content := new([64]byte)
			held.Add(1)
			runtime.AddCleanup(content, func(change int64) { held.Add(change) }, -1)
			return File{Snapshot: func() []byte { return content[:] }}
		},
	}}), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)
	visit := func() {
		_, err := os.Stat(filepath.Join(server.Dir(), "passing", fmt.Sprint(present.Load())))
		testenv.Must(t, err)
	}
	for range maxGoneNames + 2 {
		visit()
		present.Add(1)
	}
	testenv.Eventually(t, "the names to be freed", func() bool {
		visit()
		runtime.GC()
		return held.Load() < maxGoneNames/2
	})
}

// reserveGoroutines makes the runtime allocate its records of so many goroutines. It never frees such records, and the
// kernel's burst of FORGET requests needs a number of them that varies from run to run.
func reserveGoroutines(count int) {
	var started, ended sync.WaitGroup
	started.Add(count)
	for range count {
		ended.Go(func() {
			started.Done()
			started.Wait()
		})
	}
	ended.Wait()
}

// The kernel keeps the old inode of a directory in which a file was open.
func TestAnOpenFileKeepsNoRoomForNamesThatAreGone(t *testing.T) {
	testenv.NeedFUSE(t)
	const names, slack = 10_000, 400 << 10
	var gone atomic.Bool
	server, err := Mount(t.TempDir(), FixedDir(map[string]Node{"passing": Dir{
		List: func() []string { return nil },
		Lookup: func(name string) Node {
			if gone.Load() && name != "open" {
				return nil
			}
			return File{Snapshot: func() []byte { return nil }}
		},
	}}), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)
	visit := func(name string) {
		_, err := os.Stat(filepath.Join(server.Dir(), "passing", name))
		testenv.Must(t, err)
	}
	heap := func() uint64 {
		runtime.GC()
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		return memory.HeapAlloc
	}
	file, err := os.Open(filepath.Join(server.Dir(), "passing", "open"))
	testenv.Must(t, err)
	testenv.CloseLater(t, file)

	reserveGoroutines(names)
	before := heap()
	for name := range names {
		visit(fmt.Sprint(name))
	}
	gone.Store(true)
	testenv.Eventually(t, "the heap to shrink", func() bool {
		visit("open")
		return heap() < before+slack
	})
}

func TestADirectoryKeepsItsInodeWhileItsNamesStay(t *testing.T) {
	testenv.NeedFUSE(t)
	server, err := Mount(t.TempDir(), FixedDir(map[string]Node{"outer": FixedDir(map[string]Node{"inner": FixedDir(nil)})}), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)
	path := filepath.Join(server.Dir(), "outer", "inner")
	inner, err := os.Open(path)
	testenv.Must(t, err)
	testenv.CloseLater(t, inner)

	_, err = os.Stat(path)
	testenv.Must(t, err)
	stillThere, err := os.Readlink(fmt.Sprint("/proc/self/fd/", inner.Fd()))
	testenv.Must(t, err)
	testenv.Equal(t, "the path of the open directory", stillThere, path)
}
