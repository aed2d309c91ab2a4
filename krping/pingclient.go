package krping

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// A pingClient offers its source for the server to read, and then its sink for the echo.
type pingClient struct {
	*endpoint
	source, sink dataBuffer
}

func newPingClient(e *endpoint) (*pingClient, error) {
	p := &pingClient{endpoint: e}
	p.source.access, p.sink.access = verbs.RemoteRead, verbs.LocalWrite|verbs.RemoteWrite
	return p, e.memory.openBuffers(e.config.size, e.memory.mode, &p.source, &p.sink)
}

func (p *pingClient) run() error {
	p.meter.StartClock()
	return p.iterate(p.ping)
}

func (p *pingClient) ping(n, _ uint64) (uint64, error) {
	source, sink := p.source.local.Bytes, p.sink.local.Bytes
	fillPayload(source, n)
	poison(sink)
	if err := p.memory.gpu.CopyIn(source, sink); err != nil {
		return 0, err
	}

	start := time.Now()
	if err := p.advertise(p.source); err != nil {
		if n == 0 && peerEnded(err) && p.work.sawFlush && !p.messages.peerIsKrpingd() {
			err = fmt.Errorf("%w; is the server's size less than %d?", err, p.config.size)
		}
		return 0, atStep(StepAwaitRead, p.during(n, "waiting for the server to read", err))
	}
	p.faults.Before(n, sink)
	if err := p.advertise(p.sink); err != nil {
		return 0, atStep(StepAwaitWrite, p.during(n, "waiting for the server to write", err))
	}
	took := time.Since(start)
	p.work.watch.Disarm()

	if err := p.memory.gpu.CopyOut(sink); err != nil {
		return 0, err
	}
	if err := compare(sink, source, n); err != nil {
		return 0, err
	}
	p.log.data("ping data: ", sink)
	p.meter.Add(stats.Work{Iterations: 1, Payload: p.config.payload(), Took: took})
	return n + 1, nil
}

// advertise offers a buffer to the server, and waits for the go-ahead that says it is done with it.
func (p *pingClient) advertise(b dataBuffer) error {
	slot := &p.memory.slot
	// The module invalidates even a key that is invalid, but not every device allows that of a window.
	b = p.memory.rekey(b, !p.config.serverInv && (p.memory.mode == FastReg || slot.valid))
	p.messages.queueAdvert(b, p.config.size)
	if err := p.messages.post(); err != nil {
		return err
	}
	if err := p.messages.awaitMessage(); err != nil {
		return p.explain(err)
	}
	switch {
	case p.messages.gotGoodbye():
		return errOutOfTurn
	case p.messages.invalidated == b.remote.Key:
		slot.valid = false
	case p.config.serverInv:
		return errno.Errorf(unix.EPROTO, "the server did not invalidate key %#x: give it server_inv too", b.remote.Key)
	}
	return nil
}

// explain recognises a server that has tried to invalidate a key that cannot be.
func (p *pingClient) explain(err error) error {
	failed, ok := errors.AsType[*CompletionError](err)
	if ok && failed.Op == verbs.OpRecv && failed.Status == verbs.RemoteInvalidRequest && p.memory.slot.key == 0 {
		return fmt.Errorf("%w; a server with server_inv needs a client with mem_mode=fastreg or mw", err)
	}
	return err
}
