package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	repeat Method[int, string]  = "repeat"
	echo   Method[string, None] = "echo"
	wait   Method[None, None]   = "wait"
	crash  Method[None, None]   = "crash"
)

func methods() Mux {
	mux := make(Mux)
	repeat.Handle(mux, func(_ context.Context, n int) (string, error) { return strings.Repeat(fmt.Sprint("é ", n%10), n), nil })
	echo.Handle(mux, func(_ context.Context, text string) (None, error) { return None{}, errno.New(unix.EADDRINUSE, text) })
	wait.Handle(mux, func(ctx context.Context, _ None) (None, error) {
		<-ctx.Done()
		return None{}, context.Cause(ctx)
	})
	crash.Handle(mux, func(context.Context, None) (None, error) { panic("a bug") })
	return mux
}

// connect returns a client of a server, and the server's result. wrap may change the client's end of the stream.
func connect(t *testing.T, s Server, wrap func(net.Conn) net.Conn) (*Conn, <-chan error) {
	near, far := net.Pipe()
	served := make(chan error, 1)
	go func() { served <- s.Serve(t.Context(), far) }()
	if wrap != nil {
		near = wrap(near)
	}
	conn, err := Dial(t.Context(), near, "the server", DefaultMaxAnswer)
	testenv.Must(t, err)
	t.Cleanup(conn.Close)
	return conn, served
}

func TestLongAnswersToManyCallsStayApart(t *testing.T) {
	conn, served := connect(t, Server{Handler: methods(), MaxCalls: 4}, nil)
	var callers sync.WaitGroup
	for n := ownPart/4 - 10; n < ownPart/4+20; n++ {
		callers.Go(func() {
			if got, err := repeat.Call(t.Context(), conn, n, testenv.Patience); err != nil || got != strings.Repeat(fmt.Sprint("é ", n%10), n) {
				t.Errorf("%d repeats came back as %d bytes, %v", n, len(got), err)
			}
		})
	}
	callers.Wait()
	conn.Close()
	testenv.Must(t, <-served)
}

func errorOf[T None | string](_ T, err error) error { return err }

func TestAFailedCallKeepsItsErrnoAndTheConnection(t *testing.T) {
	conn, _ := connect(t, Server{Handler: methods(), MaxCalls: 1}, nil)
	ctx := t.Context()
	testenv.Fails(t, errorOf(echo.Call(ctx, conn, "two\nlines", testenv.Patience)), unix.EADDRINUSE, `two\x0alines`)
	testenv.Fails(t, errorOf(crash.Call(ctx, conn, None{}, testenv.Patience)), unix.EIO, "a bug")
	testenv.Fails(t, errorOf(Method[None, None]("absent").Call(ctx, conn, None{}, testenv.Patience)), unix.EOPNOTSUPP)
	testenv.Fails(t, errorOf(Method[string, None](repeat).Call(ctx, conn, "text", testenv.Patience)), unix.EPROTO, "request")
	testenv.Fails(t, errorOf(Method[int, None](repeat).Call(ctx, conn, 1, testenv.Patience)), unix.EPROTO, "answer")
	testenv.Fails(t, errorOf(echo.Call(ctx, conn, strings.Repeat("x", MaxRequest), testenv.Patience)), unix.E2BIG)
	testenv.Fails(t, errorOf(repeat.Call(ctx, conn, DefaultMaxAnswer/4+1, testenv.Patience)), unix.EMSGSIZE)
	testenv.Must(t, errorOf(repeat.Call(ctx, conn, 1, testenv.Patience)))
}

func TestEveryWaitEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		freed := make(chan struct{})
		defer close(freed)
		mux := methods()
		crash.Handle(mux, func(context.Context, None) (None, error) {
			<-freed
			return None{}, nil
		})
		conn, _ := connect(t, Server{Handler: mux, MaxCalls: 4}, nil)
		testenv.Fails(t, errorOf(wait.Call(t.Context(), conn, None{}, time.Minute)), unix.ETIMEDOUT, "wait was not over in 1m0s")
		testenv.Fails(t, errorOf(wait.Call(t.Context(), conn, None{}, time.Hour)), unix.ETIMEDOUT, MaxCallTime.String())
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		testenv.Fails(t, errorOf(wait.Call(ctx, conn, None{}, time.Minute)), context.DeadlineExceeded)
		_, err := crash.Call(t.Context(), conn, None{}, time.Minute)
		testenv.Contains(t, fmt.Sprint(err), "the server: it stopped answering, and was given up after 1m0s")
	})
}

func TestAServerThatFallsSilentIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go func() {
			_, _ = far.Write(frame{onlyServer, kindHello, protocol, []byte("1")}.line())
			_, _ = io.Copy(io.Discard, far)
		}()
		conn, err := Dial(t.Context(), near, "the server", DefaultMaxAnswer)
		testenv.Must(t, err)
		defer conn.Close()
		began := time.Now()
		testenv.Fails(t, errorOf(wait.Call(t.Context(), conn, None{}, time.Minute)), ErrServerSilent)
		testenv.Equal(t, "the wait", time.Since(began).Truncate(time.Second), serverSilenceLimit)
	})
}

func TestDialSaysWhyThereIsNoServer(t *testing.T) {
	for want, say := range map[string]func(io.Writer){
		"the server: it is full":                         func(w io.Writer) { Refuse(w, errors.New("it is full")) },
		"its krpingd 0.1.0 cannot work with this one":    func(w io.Writer) { _, _ = io.WriteString(w, "@krpingd - hello 1 0.1.0\n") },
		ErrCorrupted.Error():                             func(w io.Writer) { _, _ = io.WriteString(w, "SSH-2.0-OpenSSH\n") },
		"the server: it has closed the connection":       func(io.Writer) {},
		"the server: it sent a line of more than 1024 K": func(w io.Writer) { _, _ = w.Write(make([]byte, 2*DefaultMaxAnswer)) },
	} {
		near, far := net.Pipe()
		go func() {
			say(far)
			_ = far.Close()
		}()
		_, err := Dial(testenv.Context(t), near, "the server", DefaultMaxAnswer)
		testenv.Contains(t, fmt.Sprint(err), want)
	}
}

// A flipping changes one byte of the next read or write that has the word "repeat" or "done".
type flipping struct {
	net.Conn
	onRead bool
	at     int
}

func (f flipping) Write(line []byte) (int, error) {
	line = bytes.Clone(line)
	if !f.onRead && bytes.Contains(line, []byte("repeat")) {
		line[len(line)-2-f.at] ^= 1
	}
	return f.Conn.Write(line)
}

func (f flipping) Read(into []byte) (int, error) {
	n, err := f.Conn.Read(into)
	if f.onRead && bytes.Contains(into[:n], []byte("done")) {
		into[n-2-f.at] ^= 1
	}
	return n, err
}

func TestAChangedByteIsNeverTakenForData(t *testing.T) {
	const bytesAfterName = 21
	for at := range bytesAfterName {
		for _, onRead := range []bool{false, true} {
			conn, _ := connect(t, Server{Handler: methods(), MaxCalls: 1}, func(c net.Conn) net.Conn { return flipping{c, onRead, at} })
			testenv.Fails(t, errorOf(repeat.Call(t.Context(), conn, 1, testenv.Patience)), ErrCorrupted)
		}
	}
}

func TestAServerRunsNoMoreCallsThanItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var running atomic.Int32
		handler := CallerFunc(func(ctx context.Context, _ string, _ []byte, _ time.Duration) ([]byte, error) {
			running.Add(1)
			<-ctx.Done()
			return nil, nil
		})
		conn, _ := connect(t, Server{Handler: handler, MaxCalls: 3}, nil)
		for range 10 {
			go func() { _, _ = wait.Call(t.Context(), conn, None{}, time.Minute) }()
		}
		synctest.Wait()
		testenv.Equal(t, "the calls that run", running.Load(), 3)
	})
}

type streams struct {
	io.ReadCloser
	io.Writer
}

func TestASharedServerEndsWhenItsClientFallsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		in, client := io.Pipe()
		go func() {
			for range 20 {
				time.Sleep(aliveEvery)
				_, _ = client.Write(append([]byte("a banner\n"), frame{server: "*", kind: kindAlive}.line()...))
			}
		}()
		began := time.Now()
		testenv.Fails(t, Server{Handler: methods(), MaxCalls: 1, Name: "a"}.Serve(t.Context(), streams{in, io.Discard}), ErrClientSilent)
		testenv.Equal(t, "its life", time.Since(began), 20*aliveEvery+ClientSilenceLimit)
	})
}

func seedFrames(f *testing.F) {
	for _, name := range []string{onlyServer, "a"} {
		f.Add(bytes.Join([][]byte{
			frame{name, kindHello, protocol, []byte("1")}.line(), frame{name, kindCall, "1", []byte("echo 1000 \"x\"")}.line(),
			frame{name, kindPart, "1", []byte("\"a")}.line(), frame{name, kindError, "1", []byte("5 \x1b[2J")}.line(),
			frame{name, kindExit, "3", []byte("it\rdied")}.line(),
		}, nil))
	}
}

// FuzzServer gives a server any bytes. It must end with its input, and write only frames that are intact.
func FuzzServer(f *testing.F) {
	seedFrames(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, name := range []string{"", "a"} {
			var out bytes.Buffer
			mux := Mux{string(echo): methods()[string(echo)]}
			_ = Server{Handler: mux, MaxCalls: 2, Name: name}.Serve(testenv.Context(t), streams{io.NopCloser(bytes.NewReader(data)), &out})
			for line := range bytes.Lines(out.Bytes()) {
				if f, isFrame := parseFrame(bytes.TrimSuffix(line, []byte("\n"))); !isFrame || !f.verify() {
					t.Fatalf("the server wrote %q", line)
				}
			}
		}
	})
}

type nowhere struct{ io.Writer }

func (nowhere) Close() error { return nil }

// FuzzClient gives a client any bytes. No text of the server may reach an error unescaped.
func FuzzClient(f *testing.F) {
	seedFrames(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		s := NewStream("a")
		s.Other = func([]byte) {}
		c, pending := s.Client("a"), &call{done: make(chan struct{})}
		c.calls["1"] = pending
		_ = s.Run(bytes.NewReader(data), nowhere{io.Discard})
		c.Lose(LostError{Reason: "it has ended"})
		if text := fmt.Sprint(pending.err, c.Failure(), c.Version()); strings.ContainsAny(text, "\r\n\x1b") {
			t.Fatalf("the server's text came through as %q", text)
		}
	})
}
