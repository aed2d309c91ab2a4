package attach

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/doctor"
)

// Dial returns the first daemon here that accepts a request. Otherwise its error is why one has refused, or ErrNoDaemon.
func Dial(r Request) (*Conn, error) {
	var sockets *procfs.NetUNIX
	proc, err := procfs.NewFS("/proc/self")
	if err == nil {
		sockets, err = proc.NetUNIX()
	}
	if err != nil {
		return nil, ErrNoDaemon
	}
	refusal, isTried := ErrNoDaemon, make(map[string]bool)
	for _, socket := range sockets.Rows {
		if !strings.HasPrefix(socket.Path, socketPrefix) || isTried[socket.Path] {
			continue
		}
		isTried[socket.Path] = true
		conn, err := dialOne(socket.Path, r)
		if err == nil {
			return conn, nil
		} else if !errors.Is(err, ErrNoDaemon) {
			refusal = err
		}
	}
	return nil, refusal
}

// isTrusted leaves out other people, since anybody can take such a name and its answers have commands to paste.
func isTrusted(uid uint32) bool {
	const firstPerson, lastPerson = 1000, 60000
	return int(uid) == os.Geteuid() || uid < firstPerson || uid > lastPerson && uid < 1<<16
}

func dialOne(name string, r Request) (*Conn, error) {
	raw, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: name})
	if err != nil {
		return nil, ErrNoDaemon
	}
	conn := &Conn{raw, bufio.NewReader(raw)}
	if err := conn.greet(r); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (c *Conn) greet(r Request) error {
	peer, err := peerOf(c.UnixConn)
	if err != nil {
		return err
	}
	who := fmt.Sprintf("the daemon with process ID %d", peer.Pid)
	if !isTrusted(peer.Uid) {
		return fmt.Errorf("%s is that of user %d, and only your own or a system account's is used", who, peer.Uid)
	}
	_ = c.SetDeadline(time.Now().Add(greetLimit))
	_ = json.NewEncoder(c).Encode(r) // it may have refused already
	line, err := c.reader.ReadSlice('\n')
	switch answer := strings.TrimSpace(string(line)); {
	case err != nil:
		return fmt.Errorf("%s does not answer: %w", who, err)
	case answer == notNeeded:
		return ErrNoDaemon
	case answer != accepted:
		return fmt.Errorf("%s refuses: %s", who, escape.Line(answer))
	}
	return c.SetDeadline(time.Time{})
}

// Receive reads the one answer of a request, and closes the connection.
func Receive[Answer Status | doctor.Report](ctx context.Context, conn *Conn) (*Answer, error) {
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var reply Reply[Answer]
	if err := json.NewDecoder(conn).Decode(&reply); err != nil {
		return nil, fmt.Errorf("the daemon has not answered: %w", err)
	}
	if reply.Answer == nil {
		return nil, errors.New(reply.Error)
	}
	return reply.Answer, nil
}

// Pipe copies in, which may be nil, to the daemon and what that writes to out, until the daemon or ctx ends it,
// or the reader of out leaves. It closes the connection.
func Pipe(ctx context.Context, conn *Conn, in io.Reader, out io.Writer) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var inputHasEnded atomic.Bool
	if in != nil {
		go func() { // a read of standard input cannot always be ended, so the process does not wait for it
			_, _ = io.Copy(conn.UnixConn, in)
			inputHasEnded.Store(true)
			_ = conn.CloseWrite()
		}()
	}
	_, _ = io.Copy(osutil.WatchReader(out, stop), conn.reader)
	if ctx.Err() == nil && !inputHasEnded.Load() {
		return errors.New("the daemon in which this ran has ended")
	}
	return nil
}
