// Package procfs serves a tree of files that behave like those of /proc, over FUSE.
//
// Describe the tree with [Dir], [File] and [Link], and [Mount] it. A file's content is made when
// it is opened, and each line written to it is a command. The write blocks while the command
// runs, and gives the command's errno. Any number of writers may block on one path while others
// read it.
//
// A signal that would end the writer cancels the command. One that would not, such as SIGCHLD,
// leaves it running. To tell them apart the server reads the writer's /proc/PID/status, so for a
// writer outside the server's PID namespace every signal cancels.
//
// A panic in one of the tree's functions gives EIO to the system call that it served, and the
// server goes on.
//
// Each open of a file gets a kernel inode of its own, because a truncating open would otherwise
// wait for every blocked write. So flock on a file excludes nobody, and writers that share one
// descriptor opened for appending, or a bind mount of the file itself, take turns.
package procfs

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"syscall"
)

// MaxCommand is the length from which a line is refused with E2BIG. Shells cut longer lines
// there, and half a command must not run.
const MaxCommand = 4096

// ErrSignaled is the cause with which a command's context ends when its writer gets a signal.
var ErrSignaled = errors.New("the writer got a signal")

// A Node is a [Dir], a [File], a [Stream], a [Link] or a [UserLink].
type Node interface{ fileType() uint32 }

// A Dir is a directory whose entries may change at any time.
type Dir struct {
	// Lookup returns the entry with that name, or nil.
	Lookup func(name string) Node
	// List returns the names of the entries. Without it the directory looks empty, and Lookup may take any name.
	// An entry that is not looked up for a second or two then gets a new inode, so getcwd may fail in it.
	List func() []string
}

// FixedDir returns a directory that always has these entries.
func FixedDir(entries map[string]Node) Dir {
	return Dir{
		Lookup: func(name string) Node { return entries[name] },
		List:   func() []string { return slices.Sorted(maps.Keys(entries)) },
	}
}

// A Link is a symbolic link to the path that it holds.
type Link string

// A UserLink is a symbolic link whose target depends on the user who follows it, as that of /proc/self depends on the process.
// It is called each time that the link is read or followed.
type UserLink func(uid int) string

// A File can be read if it has Snapshot or Follow, and written if it has Write.
type File struct {
	// Snapshot returns the content. It is called on each open, and each return to the start. Open files
	// share the lines that their snapshots have in common. If the rest comes to more than 32 MiB, those
	// that have gone unread the longest lose theirs, and a read that is not at the start gives ESTALE.
	Snapshot func() []byte
	// Follow returns one reader's view of content that only grows, as tail -f expects.
	Follow func() Growing

	// Write runs one line, without the white space around it. The lines of one write run in
	// order, up to the first error, whose [syscall.Errno] the writer gets (EIO if it has none). Blank
	// lines and byte order marks are skipped, but an open file's first write is never nothing: if
	// it is blank, it is one empty line.
	//
	// ctx ends with the cause [ErrSignaled], ECANCELED if the writer cannot be examined, or
	// ESHUTDOWN. If Write returns ErrSignaled for the last line the write succeeds, since shells repeat
	// one that gives EINTR. If a signal keeps any line from running, the write gives ECANCELED.
	Write func(ctx context.Context, line string) error
	// Shared lets the members of [Options.Group] write too. [Writer] tells who did.
	Shared bool
	// TooLong, if set, is told the first [MaxCommand] bytes of each line that is refused for its length.
	TooLong func(ctx context.Context, start string)
	// Cut, if set, is told of a line that does not run because it may be half of one: it has no newline,
	// and ends a write of MaxCommand bytes or more. That write gives E2BIG, unless its length is a
	// multiple of MaxCommand, as a buffer's is. The line then waits for its rest, until the file is closed.
	Cut func(ctx context.Context, start string)
}

type writerKey struct{}

// Writer returns the ID of the user who opened the file, from the context of a command.
func Writer(ctx context.Context) int {
	if uid, ok := ctx.Value(writerKey{}).(int); ok {
		return uid
	}
	return -1
}

// Growing is content that gets longer, and otherwise does not change.
type Growing interface {
	io.ReaderAt
	Size() int64
}

func (Dir) fileType() uint32      { return syscall.S_IFDIR }
func (File) fileType() uint32     { return syscall.S_IFREG }
func (Link) fileType() uint32     { return syscall.S_IFLNK }
func (UserLink) fileType() uint32 { return syscall.S_IFLNK }
