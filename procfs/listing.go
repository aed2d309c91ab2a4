package procfs

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// A listing is an open directory. Its entries are a snapshot, in which each is "TYPE NAME/\n": no name
// has a slash. An entry's offset is where it ends in that.
type listing struct {
	dir     *dirNode
	entries *snapshot
	reader  *bufio.Reader
	offset  uint64
}

var _ fs.FileSeekdirer = (*listing)(nil)

func (d *dirNode) Readdir(ctx context.Context) (fs.DirStream, syscall.Errno) {
	d.server.walkers.leave(ctx)
	l := &listing{dir: d, reader: bufio.NewReaderSize(nil, 256)}
	return l, l.Seekdir(ctx, 0)
}

func (d *dirNode) listEntries() []byte {
	text := fmt.Appendf(nil, "%d ./\n%[1]d ../\n", fuse.S_IFDIR)
	if d.dir.List == nil {
		return text
	}
	for _, name := range d.dir.List() {
		if entry := d.dir.Lookup(name); entry != nil {
			text = fmt.Appendf(text, "%d %s/\n", entry.fileType(), name)
		}
	}
	return text
}

// Seekdir lists the directory anew for a return to the start.
func (l *listing) Seekdir(_ context.Context, offset uint64) syscall.Errno {
	if offset == 0 {
		l.Close()
		l.entries = l.dir.server.snapshots.take(l.dir.path, l.dir.listEntries)
	} else if offset > uint64(l.entries.size) {
		return syscall.EINVAL
	}
	l.offset = offset
	l.reader.Reset(io.NewSectionReader(l.entries, int64(offset), l.entries.size))
	return 0
}

func (l *listing) HasNext() bool { return l.offset < uint64(l.entries.size) }

func (l *listing) Next() (fuse.DirEntry, syscall.Errno) {
	line, err := l.reader.ReadString('/')
	if err == nil {
		_, err = l.reader.Discard(1)
	}
	if err != nil {
		return fuse.DirEntry{}, errno.Of(err)
	}
	l.offset += uint64(len(line)) + 1
	kind, name, _ := strings.Cut(strings.TrimSuffix(line, "/"), " ")
	mode, err := strconv.ParseUint(kind, 10, 32)
	if err != nil { // the offset of a seek was no entry's
		return fuse.DirEntry{}, syscall.EINVAL
	}
	entry := fuse.DirEntry{Name: name, Mode: uint32(mode), Ino: l.dir.inodeNumber(name), Off: l.offset}
	switch name {
	case ".":
		entry.Ino = l.dir.StableAttr().Ino
	case "..":
		entry.Ino = l.dir.parentIno
	}
	return entry, 0
}

func (l *listing) Close() {
	if l.entries != nil {
		l.entries.release()
	}
}
