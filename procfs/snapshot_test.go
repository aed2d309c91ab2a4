package procfs

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func (st *snapshotStore) usage() int64 {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.used
}

func mountTree(t *testing.T, entries map[string]Node) *Server {
	testenv.NeedFUSE(t)
	server, err := Mount(t.TempDir(), FixedDir(entries), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)
	return server
}

func openAll(t *testing.T, path string, count int) (files []*os.File) {
	for range count {
		file, err := os.Open(path)
		testenv.Must(t, err)
		t.Cleanup(func() { _ = file.Close() })
		files = append(files, file)
	}
	return files
}

func TestOpenFilesShareWhatTheyHaveInCommon(t *testing.T) {
	var common []byte
	for i := range 20000 {
		common = fmt.Appendf(common, "line %45d\n", i)
	}
	var opens atomic.Int32
	content := func(n int32) []byte { return slices.Concat(bytes.Repeat([]byte("first\n"), int(n)), common) }
	server := mountTree(t, map[string]Node{"file": File{Snapshot: func() []byte { return content(opens.Add(1)) }}})
	files := openAll(t, filepath.Join(server.Dir(), "file"), 50)
	testenv.Equal(t, "taking under 3 copies", server.snapshots.usage() < 3*int64(len(common)), true)
	for _, i := range []int32{0, 49} {
		text, err := io.ReadAll(files[i])
		testenv.Must(t, err)
		testenv.Equal(t, "being the content at the open", bytes.Equal(text, content(i+1)), true)
	}
	for _, file := range files {
		testenv.Must(t, file.Close())
	}
	testenv.Eventually(t, "an empty store", func() bool { return server.snapshots.usage() == 0 })
}

func TestSnapshotsThatShareNothingAreBounded(t *testing.T) {
	const size = snapshotRoom / 4
	var opens atomic.Int32
	server := mountTree(t, map[string]Node{"file": File{Snapshot: func() []byte { return bytes.Repeat([]byte{byte(opens.Add(1))}, size) }}})
	files := openAll(t, filepath.Join(server.Dir(), "file"), 8)
	testenv.Equal(t, "being within the bound", server.snapshots.usage() <= snapshotRoom+size+1000, true)

	got := make([]byte, 1)
	_, err := files[0].ReadAt(got, 1)
	testenv.Fails(t, err, unix.ESTALE)
	for i, want := range map[int]byte{0: 9, 7: 8} {
		_, err = files[i].ReadAt(got, 0)
		testenv.Must(t, err)
		testenv.Equal(t, "the number of the snapshot", got[0], want)
	}
}

func TestOpenDirectoriesShareTheirEntries(t *testing.T) {
	entries := map[string]Node{"odd \n name": FixedDir(nil)}
	for i := range 5000 {
		entries[strconv.Itoa(i)] = Link("x")
	}
	server := mountTree(t, entries)
	dirs := openAll(t, server.Dir(), 20)
	var one int64
	for i, dir := range dirs {
		_, err := dir.ReadDir(1)
		testenv.Must(t, err)
		if i == 0 {
			one = server.snapshots.usage()
		}
	}
	testenv.Equal(t, "taking under 3 copies", server.snapshots.usage() < 3*one, true)

	_, err := dirs[0].Seek(0, io.SeekStart)
	testenv.Must(t, err)
	all, err := dirs[0].ReadDir(0)
	testenv.Must(t, err)
	testenv.Equal(t, "the entries", len(all), len(entries))
	last := all[len(all)-1]
	testenv.Equal(t, "the last", fmt.Sprint(last.Name(), last.IsDir()), "odd \n nametrue")
}
