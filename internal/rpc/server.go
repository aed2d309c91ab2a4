package rpc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
)

// ErrClientSilent ends a server on a shared stream, which cannot count on seeing the end of its input.
var ErrClientSilent = fmt.Errorf("nothing has come from the coordinator for %v", ClientSilenceLimit)

// A Server answers the calls of one client.
type Server struct {
	Handler Caller
	// MaxCalls is how many calls may run at once. Further calls are not read until one has ended.
	MaxCalls int
	// Name is set if the stream is a launcher's, and so is shared. The server then ignores all text that is not for it.
	Name string
}

type serving struct {
	Server
	end context.CancelCauseFunc
	// wasCalledLast says that the latest frame was a call to this server. It belongs to the goroutine that reads.
	wasCalledLast bool

	mu  sync.Mutex
	out io.Writer
}

// Serve returns when ctx or the stream has ended, and every call has returned. It closes the stream.
// It returns nil if the client has closed the stream.
func (s Server) Serve(ctx context.Context, stream io.ReadWriteCloser) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	context.AfterFunc(ctx, func() { _ = stream.Close() })
	v := &serving{Server: s, end: end, out: stream}
	v.send(kindHello, protocol, []byte(build.Version))

	calls := make(chan frame)
	go func() { end(cmp.Or(v.read(ctx, stream, calls), io.EOF)) }() // A read of standard input cannot be ended, so nothing waits for it.
	var running errgroup.Group
	running.SetLimit(s.MaxCalls + 1)
	running.Go(func() error {
		v.keepAlive(ctx)
		return nil
	})
	for ctx.Err() == nil {
		select {
		case call := <-calls:
			running.Go(func() error {
				v.answer(ctx, call)
				return nil
			})
		case <-ctx.Done():
		}
	}
	_ = running.Wait() // Nothing returns an error.
	if err := context.Cause(ctx); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// Refuse tells a client why it is not served. The caller closes the stream.
func Refuse(stream io.Writer, why error) {
	_, _ = stream.Write(frame{onlyServer, kindExit, "1", []byte(escape.Line(why.Error()))}.line()) // The client may have left.
}

func (v *serving) isShared() bool { return v.Name != "" }

func (v *serving) send(k kind, word string, body []byte) {
	line := frame{cmp.Or(v.Name, onlyServer), k, word, body}.line()
	v.mu.Lock()
	defer v.mu.Unlock()
	if _, err := v.out.Write(line); err != nil {
		v.end(err)
	}
}

func (v *serving) keepAlive(ctx context.Context) {
	alive := time.NewTicker(aliveEvery)
	defer alive.Stop()
	for ctx.Err() == nil {
		select {
		case <-alive.C:
			v.send(kindAlive, "", nil)
		case <-ctx.Done():
		}
	}
}

// read passes this server's calls on, until the stream ends or has been corrupted.
func (v *serving) read(ctx context.Context, from io.Reader, calls chan<- frame) (failure error) {
	silence := time.AfterFunc(ClientSilenceLimit, func() {
		if v.isShared() {
			v.end(ErrClientSilent)
		}
	})
	defer context.AfterFunc(ctx, func() { silence.Stop() })()
	defer silence.Stop()
	tooLong := readLines(from, MaxRequest, func(line []byte) bool {
		f, isFrame := parseFrame(line)
		if isFrame {
			silence.Reset(ClientSilenceLimit)
		}
		switch {
		case v.isShared() && (!isFrame || f.server != v.Name):
			v.passOver(f)
		case !isFrame || !f.verify():
			v.send(kindCorrupted, "", nil)
			failure = ErrCorrupted
		case f.kind == kindCall:
			v.wasCalledLast, f.body = true, slices.Clone(f.body)
			select {
			case calls <- f:
			case <-ctx.Done():
			}
		}
		return failure == nil && ctx.Err() == nil
	})
	return cmp.Or(failure, tooLong)
}

// passOver takes a frame for another server. The two agents of a link's check are called in turn, and srun holds a line
// back until TCP has acknowledged the line before. That takes 40 ms unless this server says something.
func (v *serving) passOver(f frame) {
	if v.wasCalledLast && f.kind == kindCall {
		v.send(kindAlive, "", nil)
	}
	v.wasCalledLast = false
}

func (v *serving) answer(ctx context.Context, call frame) {
	method, rest, _ := bytes.Cut(call.body, []byte(" "))
	number, request, _ := bytes.Cut(rest, []byte(" "))
	milliseconds, _ := strconv.ParseUint(string(number), 10, 32) // A bad number leaves the call no time.
	text, err := v.Handler.Call(ctx, string(method), request, min(time.Duration(milliseconds)*time.Millisecond, MaxCallTime))
	if ctx.Err() != nil { // The call was cut short, so what it saw says nothing about the link.
		return
	}
	if lost, isLost := errors.AsType[*LostError](err); isLost { // The handler forwards its calls, and cannot go on.
		v.end(lost)
		return
	}
	if err != nil {
		text = fmt.Appendf(nil, "%d %s", errno.Of(err), escape.Line(err.Error()))
		v.send(kindError, call.word, text[:min(len(text), sharedPart)])
		return
	}
	part := ownPart
	if v.isShared() {
		part = sharedPart
	}
	for ; len(text) > part; text = text[part:] {
		v.send(kindPart, call.word, text[:part])
	}
	v.send(kindDone, call.word, text)
}
