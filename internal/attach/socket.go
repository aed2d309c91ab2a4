package attach

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
)

const (
	socketPrefix = "@krpingd/"
	// maxConnections is for the socket and the tree together.
	maxConnections = 1024
	// farewell is how long an ending daemon lets its commands read their last output.
	farewell = time.Second
	// acceptPause is the wait after a failed accept, as when the process has no descriptor to spare.
	acceptPause = 50 * time.Millisecond
)

var errFull = fmt.Errorf("it has its limit of %d commands, or is ending", maxConnections)

// A Handler returns the methods for one connection of a user. done is called when the connection has ended.
type Handler func(user session.User) (methods rpc.Caller, done func())

// A Server takes connections from its own user, from root, and from the members of a group.
type Server struct {
	handle   Handler
	group    *int
	listener *net.UnixListener
	life     context.Context
	end      context.CancelFunc
	workers  sync.WaitGroup

	mu          sync.Mutex
	connections int
	isClosing   bool
}

// NewServer takes the ID of the group, or nil. The caller must call Close.
func NewServer(group *int, handle Handler) *Server {
	s := &Server{handle: handle, group: group}
	s.life, s.end = context.WithCancel(context.Background())
	return s
}

// Listen opens the socket, and returns its name. Without the socket, the server still serves the streams of a tree.
func (s *Server) Listen() (name string, err error) {
	name = socketPrefix + rand.Text()
	if s.listener, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name}); err != nil {
		return "", err
	}
	s.workers.Go(func() {
		for {
			conn, err := s.listener.AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				_ = timeout.Sleep(s.life, acceptPause)
			} else if user, err := s.admit(conn); err != nil {
				refuse(conn, err)
			} else {
				s.workers.Go(func() { s.Serve(user, conn) })
			}
		}
	})
	return name, nil
}

func refuse(stream io.WriteCloser, why error) {
	rpc.Refuse(stream, why)
	_ = stream.Close()
}

// Serve serves one connection of a user who has been let in, and closes it.
func (s *Server) Serve(user session.User, stream io.ReadWriteCloser) {
	if !s.enter() {
		refuse(stream, errFull)
		return
	}
	defer s.leave()
	methods, done := s.handle(user)
	defer done()
	_ = rpc.Server{Handler: methods, MaxCalls: agent.MaxCalls}.Serve(s.life, stream) // The command reports any failure.
}

func (s *Server) enter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosing || s.connections == maxConnections {
		return false
	}
	s.connections++
	s.workers.Add(1)
	return true
}

func (s *Server) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.connections--
	s.workers.Done()
}

// Close takes no further connection, and soon ends those that it has.
func (s *Server) Close() {
	s.mu.Lock()
	s.isClosing = true
	s.mu.Unlock()
	if s.listener != nil {
		_ = s.listener.Close()
	}
	defer time.AfterFunc(farewell, s.end).Stop()
	s.workers.Wait()
	s.end()
}

func peerOf(conn *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, errors.Join(closed, err)
}

// groupsOf returns the supplementary groups that the peer had when it connected.
func groupsOf(conn *net.UnixConn) []uint32 {
	groups := make([]uint32, 1<<16)
	size := uint32(4 * len(groups))
	raw, err := conn.SyscallConn()
	var code unix.Errno
	if err != nil || raw.Control(func(fd uintptr) {
		_, _, code = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
	}) != nil || code != 0 {
		return nil
	}
	return groups[:size/4]
}

func (s *Server) admit(conn *net.UnixConn) (session.User, error) {
	peer, err := peerOf(conn)
	switch {
	case err != nil:
		return 0, err
	case !session.User(peer.Uid).IsGuest():
	case s.group == nil:
		return 0, fmt.Errorf("it is for user %d alone, since it has no --group", os.Geteuid())
	case int(peer.Gid) != *s.group && !slices.Contains(groupsOf(conn), uint32(*s.group)):
		return 0, fmt.Errorf("it is for the members of group %d", *s.group)
	}
	return session.User(peer.Uid), nil
}
