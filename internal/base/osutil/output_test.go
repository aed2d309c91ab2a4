package osutil_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func write(path string, content func(io.Writer) error) error {
	output, err := osutil.FindOutput(path)
	if err != nil {
		return err
	}
	if err := output.Open(); err != nil {
		return err
	}
	return errors.Join(output.Write(content), output.Close())
}

func text(content string) func(io.Writer) error {
	return func(to io.Writer) error {
		_, err := io.WriteString(to, content)
		return err
	}
}

func oldReport(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "report")
	testenv.Must(t, os.WriteFile(path, []byte("the old report"), 0o600))
	return path
}

// isAloneWith checks the content of a file, and that its folder has no other.
func isAloneWith(t *testing.T, path, want string) {
	t.Helper()
	got, err := os.ReadFile(path)
	testenv.Must(t, err)
	testenv.Equal(t, "the content", string(got), want)
	entries, err := os.ReadDir(filepath.Dir(path))
	testenv.Must(t, err)
	testenv.Equal(t, "the number of files", len(entries), 1)
}

func TestAFailedWriteKeepsTheOldReport(t *testing.T) {
	path := oldReport(t)
	err := write(path, func(to io.Writer) error { return errors.Join(text("half")(to), unix.ENOSPC) })
	testenv.Fails(t, err, unix.ENOSPC, path)
	isAloneWith(t, path, "the old report")
}

// likeNFS is a file system that has no unnamed files.
type likeNFS struct{ fuse.RawFileSystem }

func (likeNFS) Tmpfile(<-chan struct{}, *fuse.CreateIn, *fuse.CreateOut) fuse.Status {
	return fuse.ENOSYS
}

func TestAReportIsReplacedWithoutUnnamedFiles(t *testing.T) {
	testenv.NeedFUSE(t)
	stored, mounted := oldReport(t), t.TempDir()
	root, err := fs.NewLoopbackRoot(filepath.Dir(stored))
	testenv.Must(t, err)
	server, err := fuse.NewServer(likeNFS{fs.NewNodeFS(root, &fs.Options{})}, mounted, &fuse.MountOptions{DirectMount: true})
	testenv.Must(t, err)
	go server.Serve()
	testenv.Must(t, server.WaitMount())
	defer func() { testenv.Must(t, server.Unmount()) }()

	path := filepath.Join(mounted, filepath.Base(stored))
	testenv.Fails(t, write(path, func(to io.Writer) error { return errors.Join(text("half")(to), unix.ENOSPC) }), unix.ENOSPC)
	isAloneWith(t, stored, "the old report")
	testenv.Must(t, write(path, text("new")))
	isAloneWith(t, stored, "new")
}

func TestAKilledWriterLeavesOnlyTheOldReport(t *testing.T) {
	const variable = "TEST_REPORT"
	if path := os.Getenv(variable); path != "" {
		testenv.Must(t, write(path, func(to io.Writer) error {
			testenv.Must(t, text("half")(to))
			fmt.Println("writing")
			_, err := io.ReadAll(os.Stdin)
			return err
		}))
		return
	}
	path := oldReport(t)
	child := exec.CommandContext(testenv.Context(t), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+path)
	_, err := child.StdinPipe()
	testenv.Must(t, err)
	said, err := child.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, child.Start())
	line, _ := bufio.NewReader(said).ReadString('\n')
	testenv.Must(t, child.Process.Kill())
	_ = child.Wait()
	testenv.Equal(t, "the child's line", line, "writing\n")
	isAloneWith(t, path, "the old report")
}

func TestLinksAreFollowedAndKept(t *testing.T) {
	existing := oldReport(t)
	for _, target := range []string{existing, filepath.Join(t.TempDir(), "absent")} {
		link := filepath.Join(t.TempDir(), "link")
		relative, err := filepath.Rel(filepath.Dir(link), target)
		testenv.Must(t, err)
		testenv.Must(t, os.Symlink(relative, link))
		testenv.Must(t, write(link, text("new")))
		isAloneWith(t, target, "new")
		_, err = os.Readlink(link)
		testenv.Must(t, err)
	}
}

func TestTheOwnerAndThePermissionsAreKept(t *testing.T) {
	testenv.NeedRoot(t)
	// This list gives the owner rw-, user 7 r--, the group nothing, the mask r-- and others nothing.
	const aclName, acl = "system.posix_acl_access", "\x02\x00\x00\x00" +
		"\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\x07\x00\x00\x00" + "\x04\x00\x00\x00\xff\xff\xff\xff" +
		"\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
	path := oldReport(t)
	testenv.Must(t, os.Chown(path, 1001, 1002))
	testenv.Must(t, os.Chmod(path, 0o640))
	hasACL := unix.Setxattr(path, aclName, []byte(acl), 0) == nil
	testenv.Must(t, write(path, text("new")))
	isAloneWith(t, path, "new")
	var stat unix.Stat_t
	testenv.Must(t, unix.Stat(path, &stat))
	testenv.Equal(t, "the owner and the mode", fmt.Sprintf("%d:%d %o", stat.Uid, stat.Gid, stat.Mode&0o777), "1001:1002 640")
	if hasACL {
		kept := make([]byte, len(acl))
		_, err := unix.Getxattr(path, aclName, kept)
		testenv.Must(t, err)
		testenv.Equal(t, "the access control list", string(kept), acl)
	}
}

func TestAnOpenDescriptorSeesTheReport(t *testing.T) {
	file, err := os.Open(oldReport(t))
	testenv.Must(t, err)
	testenv.CloseLater(t, file)
	testenv.Must(t, write(fmt.Sprint("/dev/fd/", file.Fd()), text("new")))
	got, err := io.ReadAll(file)
	testenv.Must(t, err)
	testenv.Equal(t, "the content", string(got), "new")
}

func TestBadPathsAreFoundBeforeTheWrite(t *testing.T) {
	file, dir := oldReport(t), t.TempDir()
	testenv.Must(t, os.Symlink("loop", dir+"/loop"))
	for path, want := range map[string]error{
		dir: unix.EISDIR, dir + "/absent/": unix.ENOENT, dir + "/absent/report": unix.ENOENT, file + "/report": unix.ENOTDIR,
		dir + "/loop": unix.ELOOP, dir + "/" + strings.Repeat("n", 256): unix.ENAMETOOLONG,
	} {
		_, err := osutil.FindOutput(path)
		testenv.Fails(t, err, want, path)
	}
}
