package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

type listFixture struct {
	t      *testing.T
	path   string
	source *source
}

func newListFixture(t *testing.T, text string) *listFixture {
	f := &listFixture{t: t, path: filepath.Join(t.TempDir(), "hosts")}
	f.replace(text)
	var err error
	f.source, err = openSource(f.path)
	testenv.Must(t, err)
	return f
}

func (f *listFixture) replace(text string) {
	testenv.Must(f.t, os.WriteFile(f.path+".new", []byte(text), 0o600))
	testenv.Must(f.t, os.Rename(f.path+".new", f.path))
}

// looks checks the list in use after one more look, and the error that says why it is an old one.
func (f *listFixture) looks(want string, wantError error) {
	f.t.Helper()
	entries, err := f.source.read(f.t.Context(), nil)
	testenv.Equal(f.t, "the list", strings.Join(entries, " "), want)
	if !errors.Is(err, wantError) {
		f.t.Fatalf("the error is %v, want %v", err, wantError)
	}
}

func TestAListThatIsRewrittenBeforeEveryLookIsUsed(t *testing.T) {
	f := newListFixture(t, "a\nb\n")
	f.replace("# written at 1\na\nb\nc\n")
	f.looks("a b", errSettling)
	f.replace("# written at 2\nc\nb\na\n")
	f.looks("c b a", nil)
}

func TestAListThatNeverSettlesIsNotCurrent(t *testing.T) {
	f := newListFixture(t, "a\nb\n")
	for i := range 3 {
		f.replace(fmt.Sprintf("a\nn%d\n", i))
		f.looks("a b", errSettling)
	}
}

func TestAChangeThatKeepsTheSizeAndTheTimeIsSeen(t *testing.T) {
	f := newListFixture(t, "a\nb\n")
	old, err := os.Stat(f.path)
	testenv.Must(t, err)
	testenv.Must(t, os.WriteFile(f.path, []byte("a\nc\n"), 0))
	testenv.Must(t, os.Chtimes(f.path, old.ModTime(), old.ModTime()))
	f.looks("a b", errSettling)
	f.looks("a c", nil)
}

func TestAMissingOrHalfWrittenFileKeepsTheList(t *testing.T) {
	f := newListFixture(t, "a\nnode12\n")
	testenv.Must(t, os.Remove(f.path))
	f.looks("a node12", os.ErrNotExist)
	f.replace("a\nnode1")
	for range 2 {
		_, err := f.source.read(t.Context(), nil)
		testenv.Contains(t, fmt.Sprint(err), "ends within the name node12")
	}
	f.replace("a\nnode12\n")
	f.looks("a node12", nil)
}

func TestABindMountOfAReplacedFileIsNotCurrent(t *testing.T) {
	testenv.NeedRoot(t)
	outside, inside := newListFixture(t, "a\nb\n"), newListFixture(t, "a\nb\n")
	runtime.LockOSThread() // the thread ends with the test, and takes its mount namespace along
	testenv.Must(t, unix.Unshare(unix.CLONE_NEWNS))
	testenv.Must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	testenv.Must(t, unix.Mount(outside.path, inside.path, "", unix.MS_BIND, ""))
	defer func() { testenv.Must(t, unix.Unmount(inside.path, 0)) }()
	inside.looks("a b", nil)
	outside.replace("a\nc\n")
	_, err := inside.source.read(t.Context(), nil)
	testenv.Contains(t, fmt.Sprint(err), "mount its folder")
}

func TestASourceThatHangsIsNotCurrent(t *testing.T) {
	m := &Mesh{state: state{readAt: time.Now()}}
	testenv.Equal(t, "the error", m.Status().SourceError, "")
	m.state.readAt = time.Now().Add(-2 * maxListAge)
	testenv.Contains(t, m.Status().SourceError, "has not been read")
}

func TestTheOldAddressOfANameIsNotCurrent(t *testing.T) {
	c := chooser{chosen: []string{"ghost", "moved"}, answers: map[string]answer{"ghost": {err: errors.New("cannot look up ghost")}}}
	testenv.Must(t, c.staleAddress())
	c.answers["moved"] = answer{addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}, err: errors.New("cannot look up moved")}
	testenv.Contains(t, fmt.Sprint(c.staleAddress()), "cannot look up moved", "last address")
}
