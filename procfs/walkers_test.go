package procfs

import (
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestACrowdOfOpensCostsTheSameForEach(t *testing.T) {
	testenv.NeedFUSE(t)
	var lookups atomic.Int64
	server, err := Mount(t.TempDir(), Dir{Lookup: func(string) Node {
		lookups.Add(1)
		return File{Snapshot: func() []byte { return nil }}
	}}, Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)

	// With no line each took over 200, and an open by itself takes 2.
	const crowd, mostForEach = 1000, 25
	var ready, done sync.WaitGroup
	ready.Add(crowd)
	for range crowd {
		done.Go(func() {
			runtime.LockOSThread() // so that the thread ends with it
			ready.Done()
			ready.Wait()
			if _, err := os.ReadFile(filepath.Join(server.Dir(), "file")); err != nil {
				t.Error(err)
			}
		})
	}
	done.Wait()
	each := lookups.Load() / crowd
	t.Logf("each open took %d lookups", each)
	if each > mostForEach {
		t.Errorf("that is more than %d", mostForEach)
	}
}

func TestThreadsThatOpenNothingKeepNobodyOut(t *testing.T) {
	f := mountFixture(t)
	var stop atomic.Bool
	var ready, done sync.WaitGroup
	ready.Add(2 * maxWalkers)
	for range 2 * maxWalkers {
		done.Go(func() {
			runtime.LockOSThread()
			for begun := sync.OnceFunc(ready.Done); !stop.Load() && t.Context().Err() == nil; begun() {
				if fd, err := unix.Open(f.control, unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
					_ = unix.Close(fd)
				}
			}
		})
	}
	ready.Wait()
	err := f.write("a")
	stop.Store(true)
	done.Wait()
	testenv.Must(t, err)
}
