package rpc

import (
	"context"
	"io"
	"sync"
	"time"
)

// A Stream is the calling side of a byte stream, which leads to one server or to many.
// Its exported fields may be changed before Run.
type Stream struct {
	// MaxAnswer is the most bytes in one answer.
	MaxAnswer int
	// ExplainExit returns why a server is lost whose exit frame has come.
	ExplainExit func(status int, said string, hadStarted bool) LostError
	// Other is given each line that is no frame, which is valid only during the call.
	// If Other is nil, the stream is not shared, and such a line means corruption.
	Other func(line []byte)

	clients map[string]*Client
	lines   chan []byte
	silent  chan struct{}
}

// NewStream returns a stream to the servers that have these names.
func NewStream(names ...string) *Stream {
	s := &Stream{MaxAnswer: DefaultMaxAnswer, clients: make(map[string]*Client), lines: make(chan []byte), silent: make(chan struct{})}
	s.ExplainExit = func(_ int, said string, _ bool) LostError { return LostError{Reason: said} }
	for _, name := range names {
		c := &Client{name: name, label: name, stream: s, settled: make(chan struct{}), lost: make(chan struct{}), calls: make(map[string]*call)}
		c.settle, s.clients[name] = sync.OnceFunc(func() { close(c.settled) }), c
	}
	return s
}

// Client returns the client of one of the stream's servers.
func (s *Stream) Client(name string) *Client { return s.clients[name] }

// Silent is closed when the first server falls silent.
func (s *Stream) Silent() <-chan struct{} { return s.silent }

// Run carries the calls until in ends, and then closes out. The caller must then lose every client, with its reason for the end.
// The error says why Run has stopped reading, unless in has simply ended.
func (s *Stream) Run(in io.Reader, out io.WriteCloser) error {
	ended := make(chan struct{})
	var workers sync.WaitGroup
	workers.Go(func() { s.write(out, ended) })
	workers.Go(func() { s.watch(ended) })
	err := readLines(in, DefaultMaxAnswer, s.receive)
	close(ended)
	_ = out.Close()
	workers.Wait()
	return err
}

func (s *Stream) receive(line []byte) (goesOn bool) {
	f, isFrame := parseFrame(line)
	c := s.clients[f.server]
	switch {
	case c != nil && f.verify():
		c.receive(f)
	case s.Other == nil:
		s.clients[onlyServer].loseToCorruption()
		return false
	case c != nil:
		c.loseToCorruption()
	case !isFrame:
		s.Other(line)
	}
	return true
}

func (s *Stream) write(out io.Writer, ended <-chan struct{}) {
	alive := time.NewTicker(aliveEvery)
	defer alive.Stop()
	for {
		var line []byte
		select {
		case line = <-s.lines:
		case <-alive.C:
			line = frame{server: "*", kind: kindAlive}.line()
		case <-ended:
			return
		}
		_, _ = out.Write(line) // The reader sees the end of the stream.
	}
}

func (s *Stream) watch(ended <-chan struct{}) {
	const step = 500 * time.Millisecond
	tick, announce := time.NewTicker(step), sync.OnceFunc(func() { close(s.silent) })
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
		case <-ended:
			return
		}
		isAnySilent := false
		for _, c := range s.clients {
			isAnySilent = c.age(step) || isAnySilent
		}
		if isAnySilent {
			announce()
		}
	}
}

// A Conn is a client that has a stream to itself.
type Conn struct {
	*Client
	stream io.Closer
}

// Dial waits for the hello of the server behind a stream, for as long as ctx lasts. It takes over the stream, whatever it returns.
// label names the server in errors, as in "the daemon".
func Dial(ctx context.Context, stream io.ReadWriteCloser, label string, maxAnswer int) (*Conn, error) {
	s := NewStream(onlyServer)
	conn := &Conn{Client: s.Client(onlyServer), stream: stream}
	s.MaxAnswer, conn.label = maxAnswer, label
	go func() { // It ends when the stream is closed.
		reason := "it has closed the connection"
		if err := s.Run(stream, stream); err != nil {
			reason = err.Error()
		}
		conn.Lose(LostError{Reason: reason})
	}()
	select {
	case <-conn.settled:
	case <-ctx.Done():
		conn.Close()
		return nil, context.Cause(ctx)
	}
	if conn.Version() == "" {
		conn.Close()
		return nil, conn.Failure()
	}
	return conn, nil
}

// Close closes the stream, and fails the calls that are under way.
func (c *Conn) Close() {
	c.Lose(LostError{Reason: "the connection to it was closed"})
	_ = c.stream.Close()
}
