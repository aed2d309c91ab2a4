package attach

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/session"
)

const (
	socketPrefix = "@krpingd/"
	// maxClients is for those that have been let in, and greetLimit for a request and its first answer.
	maxClients, greetLimit = 16, 5 * time.Second
	maxRequest             = 4096
	// The first line from the daemon is one of these, or else why it refuses.
	accepted, notNeeded = "ok", "not needed"
)

// ErrNoDaemon says that none runs here, or none that holds the port.
var ErrNoDaemon = errors.New("no daemon runs here")

// A Conn is a request that the daemon has accepted.
type Conn struct {
	*net.UnixConn
	reader *bufio.Reader
}

func (c *Conn) Read(p []byte) (int, error) { return c.reader.Read(p) }

// A Handler does a request. It calls accept before it writes anything, or else returns why not: ErrNoDaemon if the client can do it
// by itself. ctx ends with the server.
type Handler func(ctx context.Context, r Request, user session.User, conn *Conn, accept func()) error

// A Server takes requests from its own user, root, and the members of a group.
type Server struct {
	listener *net.UnixListener
	group    *int
	stop     context.CancelFunc
	workers  sync.WaitGroup
}

// Listen takes the group's ID, or nil. The caller must call Close.
func Listen(group *int, handle Handler) (*Server, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: socketPrefix + rand.Text()})
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s, room := &Server{listener: listener, group: group, stop: stop}, make(chan struct{}, maxClients)
	s.workers.Go(func() {
		for ctx.Err() == nil {
			conn, err := listener.AcceptUnix()
			if err != nil { // as with no descriptor to spare
				_ = timeout.Sleep(ctx, 50*time.Millisecond)
				continue
			}
			select {
			case room <- struct{}{}:
				s.workers.Go(func() {
					s.serve(ctx, &Conn{conn, bufio.NewReaderSize(conn, maxRequest)}, handle)
					<-room
				})
			default:
				_, _ = fmt.Fprintf(conn, "it has its limit of %d commands\n", maxClients)
				_ = conn.Close()
			}
		}
	})
	return s, nil
}

// Close ends the requests under way.
func (s *Server) Close() {
	s.stop()
	_ = s.listener.Close()
	s.workers.Wait()
}

func peerOf(conn *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, errors.Join(closed, err)
}

// groupsOf returns the supplementary ones that the peer had when it connected.
func groupsOf(conn *net.UnixConn) []uint32 {
	groups := make([]uint32, 1<<16)
	size := uint32(4 * len(groups))
	raw, err := conn.SyscallConn()
	var code unix.Errno
	if err != nil || raw.Control(func(fd uintptr) {
		_, _, code = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS, uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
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

func (s *Server) serve(ctx context.Context, conn *Conn, handle Handler) {
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(greetLimit))
	isAccepted := false
	err := errno.Catch(func() error {
		user, err := s.admit(conn.UnixConn)
		if err != nil {
			return err
		}
		var r Request
		line, err := conn.reader.ReadSlice('\n')
		if err = cmp.Or(err, json.Unmarshal(line, &r)); err != nil {
			return err
		}
		return handle(ctx, r, user, conn, func() {
			isAccepted = true
			_, _ = fmt.Fprintln(conn, accepted) // the next write fails too
			_ = conn.SetDeadline(time.Time{})
		})
	})
	if errors.Is(err, ErrNoDaemon) {
		_, _ = fmt.Fprintln(conn, notNeeded)
	} else if err != nil && !isAccepted {
		_, _ = fmt.Fprintln(conn, escape.Line(err.Error()))
	}
}
