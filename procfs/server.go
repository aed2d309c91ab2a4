package procfs

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"io"
	"log"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/osutil"
)

// closeTimeout is how long Close waits for files that are still open after the unmount.
const closeTimeout = 500 * time.Millisecond

// maxTransfer bounds one read or write. With 4096, a short write that crosses a page boundary
// arrives as two. With much more, each blocked write holds a buffer of that size. The odd byte gets
// a third page, so that the kernel cuts a longer write at exactly this length, wherever it lies in memory.
const maxTransfer = 2*MaxCommand + 1

// ErrCannotMount is in the error of a [Mount] for which the machine or the user lacks something.
var ErrCannotMount = errors.New("cannot mount")

var errShutdown = errno.New(unix.ESHUTDOWN, "the daemon is ending")

// Options adjust a mount.
type Options struct {
	// Name makes the mount's type fuse.NAME. It is "procfs" by default.
	Name string
	// Group, if set, is the ID of a group whose members may read the tree, and write its Shared
	// files. Root may then do all that the server's user may.
	Group *int
}

func (o Options) name() string { return cmp.Or(o.Name, "procfs") }

// A Server is a mounted tree. Only its own user can enter it, unless it has a group.
type Server struct {
	point     *mountPoint
	owner     fuse.Owner
	hasGroup  bool
	mounted   time.Time
	seed      maphash.Seed
	snapshots *snapshotStore
	walkers   *walkers

	generation  atomic.Uint64
	interrupted atomic.Int32
	lastCheck   atomic.Int64 // of the connection, counted from mounted

	serving  context.Context
	shutDown context.CancelCauseFunc
	admit    sync.Mutex // orders writes.Add before writes.Wait
	writes   sync.WaitGroup
	watcher  sync.WaitGroup
	ended    chan struct{}
	close    func() error
}

// Mount serves root at dir, which must be empty or absent. It replaces a mount of the same name
// whose server has died, and refuses one that is alive.
//
// A write into an unmounted directory would make a plain file, and seem to succeed. So Close
// removes a directory that Mount made.
func Mount(dir string, root Dir, options Options) (*Server, error) {
	point, unlock, err := claimMountPoint(dir, options.name())
	if err != nil {
		return nil, err
	}
	defer unlock()
	return serve(point, point.path, root, options)
}

// serve gives target to go-fuse: the path to mount on, or /dev/fd/N for a device that is mounted.
func serve(point *mountPoint, target string, root Dir, options Options) (*Server, error) {
	s := &Server{point: point, hasGroup: options.Group != nil, mounted: time.Now(), seed: maphash.MakeSeed(), snapshots: newSnapshotStore(), walkers: newWalkers(), ended: make(chan struct{})}
	s.serving, s.shutDown = context.WithCancelCause(context.Background())
	s.close = sync.OnceValue(s.unmount)
	top := &dirNode{node: node{server: s}, dir: root, parentIno: fuse.FUSE_ROOT_ID, generation: new(generation)}
	// No timeout is set, so the kernel caches nothing.
	server, err := mount(target, top, &fs.Options{
		RootStableAttr: &fs.StableAttr{Ino: fuse.FUSE_ROOT_ID},
		MountOptions: fuse.MountOptions{
			Name: options.name(), FsName: point.source, Options: []string{"default_permissions"}, AllowOther: s.hasGroup,
			MaxWrite: maxTransfer, DirectMount: target == point.path, DisableXAttrs: true, DisableReadDirPlus: true, DisableSplice: true,
			Logger: log.New(io.Discard, "", 0),
		},
	})
	if err != nil {
		return nil, point.cannotMount(err, options)
	}
	osutil.KeepFUSEFromChildren()
	s.owner = fuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(*cmp.Or(options.Group, new(os.Getegid())))}
	go server.Serve()
	err = server.WaitMount()
	s.watcher.Go(s.watchMountTable)
	go func() {
		server.Wait()
		s.shutDown(errShutdown)
		close(s.ended)
	}()
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func mount(dir string, root fs.InodeEmbedder, options *fs.Options) (*fuse.Server, error) {
	return fuse.NewServer(noRetryFS{fs.NewNodeFS(root, options)}, dir, &options.MountOptions)
}

// Dir is the absolute path of the mount.
func (s *Server) Dir() string { return s.point.path }

// Done is closed when the tree has been unmounted from outside, or Close has begun.
func (s *Server) Done() <-chan struct{} { return s.serving.Done() }

// Close ends the commands that are running with ESHUTDOWN, waits for them, and unmounts the tree
// even if it is busy. Files that are still open stay readable until they are closed.
func (s *Server) Close() error { return s.close() }

func (s *Server) unmount() error {
	s.admit.Lock()
	s.shutDown(errShutdown)
	s.admit.Unlock()
	s.writes.Wait()

	s.watcher.Wait()

	var err error
	if path, found := s.point.find(); found {
		err = detach(path)
		if err != nil && s.point.isGone() {
			err = nil // whoever did it
		}
	}
	select {
	case <-s.ended:
	case <-time.After(closeTimeout):
	}
	return cmp.Or(err, s.point.removeMadeDirs())
}

func (s *Server) beginWrite() bool {
	s.admit.Lock()
	defer s.admit.Unlock()
	if s.serving.Err() != nil {
		return false
	}
	s.writes.Add(1)
	return true
}

// checkConnection shuts the server down if the kernel has cut it off. go-fuse reports that only
// after every write has returned, which would be never.
func (s *Server) checkConnection() {
	now, last := int64(time.Since(s.mounted)), s.lastCheck.Load()
	if last != 0 && now-last < int64(pollEvery) || !s.lastCheck.CompareAndSwap(last, now) {
		return
	}
	if path, found := s.point.find(); found && isDisconnected(unix.Statfs(path, new(unix.Statfs_t))) {
		s.shutDown(errShutdown)
	}
}

// watchMountTable shuts the server down when its mount is gone. After a lazy unmount the kernel
// says nothing for as long as a writer is blocked, and nobody could reach that writer's test.
func (s *Server) watchMountTable() {
	table, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer func() { _ = unix.Close(table) }()
	wake, waker, err := os.Pipe()
	if err != nil {
		return
	}
	defer func() { _ = wake.Close() }()
	context.AfterFunc(s.serving, func() { _ = waker.Close() })

	events := []unix.PollFd{{Fd: int32(table), Events: unix.POLLPRI}, {Fd: int32(wake.Fd())}}
	for events[1].Revents == 0 {
		if s.point.isGone() {
			s.shutDown(errShutdown)
		}
		_, _ = unix.Poll(events, -1) // after EINTR, as after a change, it looks again
	}
}
