package procfs

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func premount(t *testing.T, dir string) Premounted {
	testenv.NeedRoot(t)
	testenv.NeedFUSE(t)
	waiting, err := Premount(dir, Options{})
	testenv.Must(t, err)
	return waiting
}

func TestPremountedTreeIsServedLater(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "made")
	server, err := premount(t, dir).Serve(FixedDir(map[string]Node{"file": File{Snapshot: func() []byte { return []byte("text") }}}), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, server)
	text, err := os.ReadFile(filepath.Join(dir, "file"))
	testenv.Must(t, err)
	testenv.Equal(t, "the file", string(text), "text")
	testenv.Must(t, server.Close())
	testenv.Fails(t, unix.Access(dir, unix.F_OK), unix.ENOENT)
}

func TestPremountedTreeThatIsGone(t *testing.T) {
	dir := t.TempDir()
	waiting := premount(t, dir)
	testenv.Must(t, unix.Unmount(dir, unix.MNT_DETACH))
	_, err := waiting.Serve(FixedDir(nil), Options{})
	testenv.Fails(t, err, unix.ENOENT, "unmounted")
}
