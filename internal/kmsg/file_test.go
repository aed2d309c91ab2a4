package kmsg

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func openForTest(t *testing.T, path string) *File {
	file, err := OpenFile(path)
	testenv.Must(t, err)
	f := NewFile(file, path)
	t.Cleanup(func() { _ = f.file.Close() })
	return f
}

func writeLine(t *testing.T, f *File, line string) {
	t.Helper()
	_, err := f.Write([]byte(line + "\n"))
	testenv.Must(t, err)
}

func holds(t *testing.T, path, want string) {
	t.Helper()
	got, err := os.ReadFile(path)
	testenv.Must(t, err)
	testenv.Equal(t, filepath.Base(path), string(got), want)
}

func TestLineTornByAnEarlierDaemonIsEnded(t *testing.T) {
	path := filepath.Join(t.TempDir(), "log")
	testenv.Must(t, os.WriteFile(path, []byte("whole\nto"), 0o600))
	writeLine(t, openForTest(t, path), "next")
	holds(t, path, "whole\nto\nnext\n")
}

func TestFileFollowsARotation(t *testing.T) {
	path := filepath.Join(t.TempDir(), "log")
	f := openForTest(t, path)
	var warnings []error
	f.Warn = func(err error) { warnings = append(warnings, err) }
	writeLine(t, f, "one")
	testenv.Must(t, os.Rename(path, path+".1"))
	writeLine(t, f, "two")
	holds(t, path+".1", "one\n")

	// While the path cannot be opened, no line is lost.
	testenv.Must(t, os.Rename(path, path+".2"))
	testenv.Must(t, unix.Mkfifo(path, 0o600))
	writeLine(t, f, "three")
	writeLine(t, f, "four")
	holds(t, path+".2", "two\nthree\nfour\n")
	testenv.Equal(t, "the number of warnings", len(warnings), 1)

	testenv.Must(t, os.Remove(path))
	writeLine(t, f, "five")
	holds(t, path, "five\n")
}
