package procfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A fixture is a mount whose control file blocks on "block" until released, and fails on "fail".
type fixture struct {
	*Server
	control string
	blocked chan context.Context
	release chan struct{}

	mu    sync.Mutex
	lines []string
}

func mountFixture(t *testing.T) *fixture {
	testenv.NeedFUSE(t)
	f := &fixture{blocked: make(chan context.Context, 1000), release: make(chan struct{})}
	var err error
	f.Server, err = Mount(filepath.Join(t.TempDir(), "made", "here"), FixedDir(map[string]Node{
		"control": File{
			Snapshot: func() []byte { return []byte(f.history()) },
			Write:    f.run,
			TooLong:  func(_ context.Context, start string) { f.note("too long: " + start[:3]) },
			Cut:      func(_ context.Context, start string) { f.note("cut: " + start) },
		},
		"sub": FixedDir(map[string]Node{"up": Link("../control"), "info": File{Snapshot: func() []byte { return nil }}}),
	}), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, f)
	f.control = filepath.Join(f.Dir(), "control")
	return f
}

func (f *fixture) note(line string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lines = append(f.lines, line)
}

func (f *fixture) history() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return strings.Join(f.lines, "|")
}

func (f *fixture) run(ctx context.Context, line string) error {
	f.note(line)
	switch line {
	case "fail":
		return fmt.Errorf("wrapped: %w", unix.EBADMSG)
	case "later":
		return unix.EAGAIN
	case "odd":
		return errors.New("no errno")
	case "block":
		f.blocked <- ctx
		select {
		case <-f.release:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// awaitBlocked must not hang: a process that dies while it writes to its own mount cannot be reaped.
func (f *fixture) awaitBlocked(t *testing.T) context.Context {
	select {
	case ctx := <-f.blocked:
		return ctx
	case <-testenv.Context(t).Done():
		t.Fatal("a write did not reach its command")
		return nil
	}
}

func (f *fixture) write(text string) error { return os.WriteFile(f.control, []byte(text), 0) }

func (f *fixture) open(t *testing.T, flags int) *os.File {
	file, err := os.OpenFile(f.control, flags, 0)
	testenv.Must(t, err)
	testenv.CloseLater(t, file)
	return file
}

func TestLinesRunInOrderUpToAFailure(t *testing.T) {
	f := mountFixture(t)
	testenv.Must(t, f.write("\n a \r\n\n\tb"))
	testenv.Fails(t, f.write("c\nfail\nd\n"), unix.EBADMSG)
	testenv.Fails(t, f.write("odd"), unix.EIO)
	testenv.Must(t, f.write("\n"))
	testenv.Equal(t, "the commands", f.history(), "a|b|c|fail|odd|")
}

func TestManyWritersBlockWhileReadersGoOn(t *testing.T) {
	const writers = 200
	f := mountFixture(t)
	shared := f.open(t, os.O_WRONLY)
	results := make(chan error, writers)
	for i := range writers {
		go func() {
			if i%3 == 0 { // os.File would make these take turns
				_, err := unix.Write(int(shared.Fd()), []byte("block\n"))
				results <- err
				return
			}
			file, err := os.OpenFile(f.control, os.O_WRONLY|[]int{0, os.O_TRUNC, os.O_APPEND}[i%3], 0)
			if err == nil {
				_, err = file.WriteString("block\n")
				err = errors.Join(err, file.Close())
			}
			results <- err
		}()
	}
	release := sync.OnceFunc(func() { close(f.release) })
	defer release()
	for range writers {
		f.awaitBlocked(t)
	}
	text, err := os.ReadFile(f.control)
	testenv.Must(t, err)
	testenv.Equal(t, "the writers seen", strings.Count(string(text), "block"), writers)
	release()
	for range writers {
		testenv.Must(t, <-results)
	}
}

func TestLongLineRunsNoPartOfItself(t *testing.T) {
	f := mountFixture(t)
	file := f.open(t, os.O_WRONLY)
	for _, piece := range []string{strings.Repeat("x", MaxCommand), "the middle", "the end\n"} {
		_, err := file.WriteString(piece)
		testenv.Fails(t, err, unix.E2BIG)
	}
	_, err := file.WriteString("next\n")
	testenv.Must(t, err)
	testenv.Must(t, f.write(strings.Repeat(" ", MaxCommand-5)+"fits"))
	testenv.Equal(t, "the commands", f.history(), "too long: xxx|next|fits")
}

func TestRepeatOfAFailedWriteRunsNothing(t *testing.T) {
	h := &handle{}
	h.failed, h.failedWith, h.failedAt = "fail\n", unix.EBADMSG, time.Now().Add(time.Hour)
	testenv.Equal(t, "a prompt repeat", h.rejectRepeat([]byte("fail\n")), unix.EBADMSG)
	testenv.Equal(t, "another command", h.rejectRepeat([]byte("other\n")), 0)
	h.failedAt = time.Now().Add(-repeatWindow)
	testenv.Equal(t, "a later repeat", h.rejectRepeat([]byte("fail\n")), 0)
}

func TestSnapshotHoldsUntilTheStartIsReadAgain(t *testing.T) {
	f := mountFixture(t)
	testenv.Must(t, f.write("one"))
	file := f.open(t, os.O_RDONLY)
	for _, want := range []string{"one", "one|more|more"} {
		testenv.Must(t, f.write("more"))
		_, err := file.Seek(0, io.SeekStart)
		testenv.Must(t, err)
		text, err := io.ReadAll(file)
		testenv.Must(t, err)
		testenv.Equal(t, "the content", string(text), want)
	}
}

func TestTreeCannotBeChanged(t *testing.T) {
	f := mountFixture(t)
	info := filepath.Join(f.Dir(), "sub", "info")
	testenv.Fails(t, os.WriteFile(f.control+"2", nil, 0o644), os.ErrNotExist)
	testenv.Fails(t, os.WriteFile(info, []byte("x"), 0), os.ErrPermission)
	testenv.Fails(t, os.Remove(f.control), os.ErrPermission)
	testenv.Fails(t, os.Chmod(f.control, 0o666), os.ErrPermission)

	direct, err := os.Stat(f.control)
	testenv.Must(t, err)
	linked, err := os.Stat(filepath.Join(f.Dir(), "sub", "up"))
	testenv.Must(t, err)
	testenv.Equal(t, "being the same file", os.SameFile(direct, linked), true)
	testenv.Equal(t, "the mode", direct.Mode(), 0o644)
}

func TestCloseFailsBlockedWritesAndTidies(t *testing.T) {
	f := mountFixture(t)
	result := make(chan error)
	go func() { result <- f.write("block") }()
	ctx := f.awaitBlocked(t)
	testenv.Must(t, f.Close())
	testenv.Fails(t, <-result, unix.ESHUTDOWN)
	testenv.Fails(t, context.Cause(ctx), unix.ESHUTDOWN)
	_, err := os.Stat(filepath.Dir(f.Dir()))
	testenv.Fails(t, err, os.ErrNotExist)
}

func TestForcedUnmountEndsBlockedCommands(t *testing.T) {
	testenv.NeedRoot(t)
	f := mountFixture(t)
	result := make(chan error)
	go func() { result <- f.write("block") }()
	ctx := f.awaitBlocked(t)
	_ = unix.Unmount(f.Dir(), unix.MNT_FORCE) // EBUSY, as a rule, but the connection is cut
	testenv.Fails(t, <-result, unix.ECONNABORTED)
	<-ctx.Done()
	<-f.Done()
}

func TestMountPointsThatAreRefused(t *testing.T) {
	live, full := mountFixture(t).Dir(), t.TempDir()
	plain := filepath.Join(full, "krping")
	testenv.Must(t, os.WriteFile(plain, nil, 0o600))
	for dir, want := range map[string]string{
		live: "served already", full: "not empty", plain: "not a directory", plain + "/x": "not a directory", "": "cannot use",
	} {
		_, err := Mount(dir, FixedDir(nil), Options{})
		testenv.Contains(t, fmt.Sprint(err), want)
	}
}

func TestMountPointThatWasThereStays(t *testing.T) {
	testenv.NeedFUSE(t)
	dir := t.TempDir()
	server, err := Mount(dir, FixedDir(nil), Options{})
	testenv.Must(t, err)
	testenv.Must(t, server.Close())
	_, err = os.ReadDir(dir)
	testenv.Must(t, err)
}

func TestLazyUnmountEndsTheServerAndSparesItsSuccessor(t *testing.T) {
	f := mountFixture(t)
	result := make(chan error)
	go func() { result <- f.write("block") }()
	f.awaitBlocked(t)
	testenv.Must(t, detach(f.Dir()))
	testenv.Fails(t, <-result, unix.ESHUTDOWN)

	successor, err := Mount(f.Dir(), FixedDir(map[string]Node{"link": Link("x")}), Options{})
	testenv.Must(t, err)
	testenv.CloseLater(t, successor)
	testenv.Must(t, f.Close())
	_, err = os.Readlink(filepath.Join(f.Dir(), "link"))
	testenv.Must(t, err)
}

func TestMountFollowsARenamedParent(t *testing.T) {
	f := mountFixture(t)
	renamed := filepath.Dir(f.Dir()) + "2"
	testenv.Must(t, os.Rename(filepath.Dir(f.Dir()), renamed))
	f.checkConnection()
	testenv.Must(t, os.WriteFile(filepath.Join(renamed, "here", "control"), []byte("x"), 0))
	testenv.Must(t, f.Close())
	testenv.Equal(t, "being unmounted", f.point.isGone(), true)
}

func TestOverALimitIsFinalForEveryWriter(t *testing.T) {
	f := mountFixture(t)
	for flags, want := range map[int]error{0: unix.EAGAIN, unix.O_NONBLOCK: unix.EBUSY} {
		fd, err := unix.Open(f.control, unix.O_WRONLY|unix.O_CLOEXEC|flags, 0)
		testenv.Must(t, err)
		_, err = unix.Write(fd, []byte("later"))
		testenv.Must(t, unix.Close(fd))
		testenv.Fails(t, err, want)
	}
	testenv.Fails(t, os.WriteFile(f.control, []byte("later"), 0), unix.EBUSY)
}
