package attach

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/rpc"
)

const (
	// answerLimit is how long a daemon may take to say hello, or to answer a call that waits for nothing.
	answerLimit = 5 * time.Second
	// maxAnswer has room for the status of the default limit of sessions, several times over.
	maxAnswer = 64 << 20
	// serviceAccount is the user as whom the packaged service runs.
	serviceAccount = "krpingd"
)

var (
	// ErrNoDaemon says that no daemon runs in this network namespace, or none that will do.
	ErrNoDaemon = errors.New("no daemon runs here")
	// ErrNoTree says that a folder is not the tree of a daemon.
	ErrNoTree = errors.New("no tree is mounted")

	errNoAnswer = fmt.Errorf("it does not answer within %v, and may be suspended", answerLimit)

	errOtherRelease = errors.New("is another release of krpingd: restart it with this one")
)

// Find returns the first daemon of this network namespace that will talk to this user. If needsRoCE is set, that must be
// a daemon that holds the port of roce0. The error is ErrNoDaemon, or says why a daemon could not be used.
func Find(ctx context.Context, needsRoCE bool) (*rpc.Conn, error) {
	failure := ErrNoDaemon
	for _, name := range socketNames() {
		conn, err := dialSocket(ctx, name)
		willDo := !needsRoCE
		if err == nil && needsRoCE {
			willDo, err = HoldsRoCEPort.Call(ctx, conn, build.Own(), answerLimit)
		}
		if err == nil && willDo {
			return conn, nil
		}
		if conn != nil {
			conn.Close()
		}
		if err != nil && !errors.Is(err, ErrNoDaemon) {
			failure = err
		}
	}
	return nil, failure
}

func socketNames() (names []string) {
	proc, err := procfs.NewFS("/proc/self")
	if err != nil {
		return nil
	}
	sockets, err := proc.NetUNIX()
	if err != nil {
		return nil
	}
	const isListening = 1 << 16 // This is the kernel's __SO_ACCEPTCON.
	for _, socket := range sockets.Rows {
		if strings.HasPrefix(socket.Path, socketPrefix) && socket.Flags&isListening != 0 {
			names = append(names, socket.Path)
		}
	}
	return names
}

// isTrusted reports whether a daemon of that user may be believed. Anybody can take the name of a socket, and a daemon's
// answers become verdicts, and commands that the user pastes into a shell.
func isTrusted(uid uint32) bool {
	if uid == 0 || int(uid) == os.Geteuid() {
		return true
	}
	service, err := user.Lookup(serviceAccount)
	return err == nil && service.Uid == strconv.Itoa(int(uid))
}

func dialSocket(ctx context.Context, name string) (*rpc.Conn, error) {
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: name})
	if err != nil {
		return nil, ErrNoDaemon
	}
	peer, err := peerOf(socket)
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	label := fmt.Sprintf("the daemon with process ID %d", peer.Pid)
	if !isTrusted(peer.Uid) {
		_ = socket.Close()
		return nil, fmt.Errorf("%s belongs to user %d, and only a daemon of root, of the user %s or of your own is trusted",
			label, peer.Uid, serviceAccount)
	}
	return greet(ctx, socket, label)
}

func greet(ctx context.Context, stream io.ReadWriteCloser, label string) (*rpc.Conn, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, answerLimit, fmt.Errorf("%s: %w", label, errNoAnswer))
	defer cancel()
	conn, err := rpc.Dial(ctx, stream, label, maxAnswer)
	if errors.Is(err, rpc.ErrCorrupted) { // Nothing changes a message within one host.
		return nil, fmt.Errorf("%s %w", label, errOtherRelease)
	}
	return conn, err
}

// Open connects to the daemon whose tree is mounted on dir.
func Open(ctx context.Context, dir string) (*rpc.Conn, error) {
	label := "the daemon at " + dir
	name, err := askTree(ctx, label, func() (string, error) { return os.Readlink(filepath.Join(dir, SocketLink)) })
	if errors.Is(err, errNoAnswer) {
		return nil, err
	}
	if err == nil && strings.HasPrefix(name, socketPrefix) {
		if conn, err := dialSocket(ctx, name); err == nil || errors.Is(err, errNoAnswer) {
			return conn, err
		}
	}
	// os.OpenFile would hand the file to Go's poller, whose Close waits for a read that a suspended daemon never ends.
	fd, err := askTree(ctx, label, func() (int, error) { return unix.Open(filepath.Join(dir, StreamFile), unix.O_RDWR|unix.O_CLOEXEC, 0) })
	switch {
	case errors.Is(err, fs.ErrNotExist) && unix.Access(filepath.Join(dir, "sessions"), unix.F_OK) == nil:
		return nil, fmt.Errorf("%s %w", label, errOtherRelease)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.ENOTCONN):
		return nil, fmt.Errorf("%w at %s", ErrNoTree, dir)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("this user may not enter %s: the daemon's --group says who may", dir)
	case err != nil:
		return nil, err
	}
	return greet(ctx, os.NewFile(uintptr(fd), StreamFile), label)
}

// askTree waits only so long for a system call on the tree. A call that is given up ends with the process.
func askTree[T string | int](ctx context.Context, label string, systemCall func() (T, error)) (none T, _ error) {
	var result T
	done := make(chan error, 1)
	go func() {
		var err error = unix.EINTR
		for errors.Is(err, unix.EINTR) {
			result, err = systemCall()
		}
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-time.After(answerLimit):
		return none, fmt.Errorf("%s: %w", label, errNoAnswer)
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// StatusOf asks a daemon what it is doing.
func StatusOf(ctx context.Context, daemon rpc.Caller) (Status, error) {
	return ReadStatus.Call(ctx, daemon, rpc.None{}, answerLimit)
}
