package rpc

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
)

// A LostError says that a server has never started, or no longer answers.
type LostError struct {
	// Server names the server for people. For an agent it is the name of the host.
	Server, Reason string
	// NeedsProgram says that the server's host was reached, and has no krpingd that can work with this one.
	NeedsProgram bool
	// Err is ErrCorrupted, ErrServerSilent or nil.
	Err error
}

func (e *LostError) Error() string { return e.Server + ": " + e.Reason }

// Unwrap returns Err.
func (e *LostError) Unwrap() error { return e.Err }

// ErrServerSilent is the cause with which a server is lost if nothing more comes from it.
var ErrServerSilent = fmt.Errorf("it fell silent during the run, and was given up after %v", serverSilenceLimit)

// A Client calls one server. It is for any number of goroutines.
type Client struct {
	name, label string
	stream      *Stream
	// settled is closed once the server has said hello, or is lost. lost is closed when why is set.
	settled, lost chan struct{}
	settle        func()

	mu                 sync.Mutex
	version            string
	isHeard, hasExited bool
	silence            time.Duration
	why                *LostError
	lastCall           int
	calls              map[string]*call
}

type call struct {
	answer        []byte
	err           error
	done          chan struct{}
	waited, limit time.Duration
}

// Settled is closed once the server has said hello, or is lost.
func (c *Client) Settled() <-chan struct{} { return c.settled }

// Lost is closed once [Client.Failure] is set.
func (c *Client) Lost() <-chan struct{} { return c.lost }

// Version returns the version of the server's krpingd. It is empty until the server has said hello.
func (c *Client) Version() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.version
}

// IsHeard reports whether any frame has come for this server, even if that frame only says why the server has ended.
func (c *Client) IsHeard() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.isHeard
}

// Failure returns why the server is lost, or nil.
func (c *Client) Failure() *LostError {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.why
}

// Lose gives the server up, and fails every call. Only the first reason counts.
func (c *Client) Lose(why LostError) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.why == nil {
		why.Server, why.Reason = c.label, escape.Line(why.Reason)
		c.why = &why
		close(c.lost)
	}
	c.settle()
}

// Call implements [Caller]. A server that takes longer than limit is lost.
// The error is a *LostError, the cause of ctx, or the error of the server's handler.
func (c *Client) Call(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error) {
	if len(request) > MaxRequest {
		return nil, errno.Errorf(unix.E2BIG, "a request must be shorter than %d KiB", MaxRequest>>10)
	}
	pending := &call{done: make(chan struct{}), limit: limit}
	c.mu.Lock()
	c.lastCall++
	id := strconv.Itoa(c.lastCall)
	c.calls[id] = pending
	c.mu.Unlock()
	defer c.forget(id)

	line := frame{c.name, kindCall, id, fmt.Appendf(nil, "%s %d %s", method, limit.Milliseconds(), request)}.line()
	for queue := c.stream.lines; ; queue = nil {
		select {
		case queue <- line:
		case <-pending.done:
			return pending.answer, pending.err
		case <-c.lost:
			return c.afterLoss(pending)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// afterLoss prefers an answer that came just before the server ended.
func (c *Client) afterLoss(pending *call) ([]byte, error) {
	select {
	case <-pending.done:
		return pending.answer, pending.err
	default:
		return nil, c.Failure()
	}
}

func (c *Client) forget(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.calls, id)
}

// age gives up a server that is overdue, and reports whether the server has fallen silent. The waits are counted in
// steps and not by the clock, so that they stand still while this process is suspended.
func (c *Client) age(step time.Duration) (isSilent bool) {
	c.mu.Lock()
	var overdue time.Duration
	if c.version != "" && !c.hasExited {
		c.silence += step
	}
	for _, pending := range c.calls {
		pending.waited += step
		if pending.waited > pending.limit+step {
			overdue = pending.limit
		}
	}
	isSilent = c.silence > serverSilenceLimit
	c.mu.Unlock()
	if isSilent {
		c.Lose(LostError{Reason: ErrServerSilent.Error(), Err: ErrServerSilent})
	} else if overdue > 0 {
		c.Lose(LostError{Reason: fmt.Sprintf("it stopped answering, and was given up after %v", overdue)})
	}
	return isSilent
}

func (c *Client) loseToCorruption() {
	c.Lose(LostError{Reason: ErrCorrupted.Error(), Err: ErrCorrupted})
}

func (c *Client) receive(f frame) {
	c.mu.Lock()
	c.isHeard, c.hasExited, c.silence = true, f.kind == kindExit, 0
	c.mu.Unlock()
	switch f.kind {
	case kindHello:
		c.greet(f)
	case kindExit:
		status, _ := strconv.Atoi(f.word)
		c.Lose(c.stream.ExplainExit(status, string(f.body), c.Version() != ""))
	case kindCorrupted:
		c.loseToCorruption()
	case kindPart, kindDone, kindError:
		c.collect(f)
	case kindAlive, kindCall: // A call is the echo of a terminal.
	}
}

func (c *Client) greet(hello frame) {
	version := fmt.Sprintf("%.40s", escape.Line(string(hello.body)))
	if hello.word != protocol || version == "" {
		c.Lose(LostError{Reason: "its krpingd " + version + " cannot work with this one", NeedsProgram: true})
		return
	}
	c.mu.Lock()
	c.version = version
	c.mu.Unlock()
	c.settle()
}

func (c *Client) collect(f frame) {
	c.mu.Lock()
	defer c.mu.Unlock()
	pending := c.calls[f.word]
	if pending == nil {
		return
	}
	pending.answer = append(pending.answer, f.body...)
	switch limit := c.stream.MaxAnswer; {
	case f.kind == kindError:
		pending.answer, pending.err = nil, parseError(f.body)
	case len(pending.answer) > limit:
		pending.answer, pending.err = nil, errno.Errorf(unix.EMSGSIZE, "the answer is longer than %d KiB", limit>>10)
	case f.kind == kindPart:
		return
	}
	delete(c.calls, f.word)
	close(pending.done)
}

func parseError(body []byte) error {
	number, text, _ := bytes.Cut(body, []byte(" "))
	code, err := strconv.ParseUint(string(number), 10, 8)
	if err != nil || code == 0 {
		code = uint64(unix.EIO)
	}
	return errno.New(unix.Errno(code), escape.Line(string(text[:min(len(text), sharedPart)])))
}
