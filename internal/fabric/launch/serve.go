package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
)

// maxCalls is for those under way at one agent. A coordinator makes one for each port.
const maxCalls = 1024

// A Handler answers a call. Neither the request nor the answer has a newline. It is called on many goroutines at once.
type Handler func(ctx context.Context, request []byte) (answer []byte, err error)

var errSilence = fmt.Errorf("nothing has come from the coordinator for %v", silenceLimit)

// Serve is the agent's side. It returns when ctx or the input has ended, and each call has. It closes the input.
func Serve(ctx context.Context, host string, in io.ReadCloser, out io.Writer, handle Handler) error {
	ctx, cancel := context.WithCancelCause(ctx)
	silence := time.AfterFunc(silenceLimit, func() { cancel(errSilence) })
	defer silence.Stop()
	var mu sync.Mutex
	say := func(k kind, word string, rest []byte) {
		mu.Lock()
		defer mu.Unlock()
		if _, err := out.Write(line{host, k, word, rest}.bytes()); err != nil {
			cancel(err)
		}
	}
	say(kindHello, protocol, []byte(build.Version))

	calls := make(chan line)
	go func() { // a read of standard input cannot always be ended, so the process does not wait for it
		defer cancel(io.EOF)
		isLastOwn := false
		readLines(in, func(l line) {
			silence.Reset(silenceLimit)
			isOwn := l.host == host && l.kind == kindCall
			if isOwn {
				l.rest = slices.Clone(l.rest)
				select {
				case calls <- l:
				case <-ctx.Done():
				}
			} else if isLastOwn && l.kind == kindCall {
				// Two agents that check a link are called in turn. srun holds a line back until TCP has acknowledged
				// the one before, which takes 40 ms if nothing is said.
				say(kindAlive, "", nil)
			}
			isLastOwn = isOwn
		}, func([]byte) {})
	}()
	var running sync.WaitGroup
	room := make(chan struct{}, maxCalls)
	alive := time.NewTicker(aliveEvery)
	defer alive.Stop()
	for ctx.Err() == nil {
		select {
		case <-alive.C:
			say(kindAlive, "", nil)
		case call := <-calls:
			room <- struct{}{}
			running.Go(func() {
				answer(ctx, call, handle, say)
				<-room
			})
		case <-ctx.Done():
		}
	}
	running.Wait()
	_ = in.Close()
	if err := context.Cause(ctx); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func answer(ctx context.Context, call line, handle Handler, say func(k kind, word string, rest []byte)) {
	var text []byte
	err := errno.Catch(func() (err error) {
		text, err = handle(ctx, call.rest)
		return err
	})
	if ctx.Err() != nil { // and so what the call saw says nothing of the link
		return
	}
	if err != nil {
		text = []byte(escape.Line(err.Error()))
		say(kindError, call.word, text[:min(len(text), maxPart)])
		return
	}
	for ; len(text) > maxPart; text = text[maxPart:] {
		say(kindPart, call.word, text[:maxPart])
	}
	say(kindDone, call.word, text)
}
