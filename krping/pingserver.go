package krping

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// A pingServer reads its client's source into its one buffer, and writes that to the client's sink.
type pingServer struct {
	*endpoint
	buffer dataBuffer
}

func newPingServer(e *endpoint) (*pingServer, error) {
	p := &pingServer{endpoint: e}
	return p, p.openBuffer()
}

func (p *pingServer) openBuffer() error {
	mode := p.memory.mode
	p.buffer = dataBuffer{access: p.memory.info.ReadSinkAccess}
	if mode == Window { // a server advertises nothing, so it has no use for one
		mode = MR
	}
	return p.memory.openBuffers(p.config.size, mode, &p.buffer)
}

func (p *pingServer) run() error {
	p.meter.StartClock()
	p.work.watch.Arm() // a client that has connected owes its first ping
	for n := uint64(0); ; n++ {
		// A client that is finished leaves here, and nowhere else.
		source, err := p.awaitAdvert()
		switch {
		case p.messages.gotGoodbye():
			return atStep(StepAwaitSource, p.ending.afterGoodbye(n, 0))
		case errors.Is(err, verbs.ErrPeerDisconnected):
			return atStep(StepAwaitSource, p.ending.clientLeft(n))
		case err != nil:
			return atStep(StepAwaitSource, p.during(n, "waiting for the source advert", err))
		}
		isLast := p.ending.isRequested()
		if err := p.answer(n, source); err != nil {
			return err
		}
		if isLast && p.ending.isRequested() {
			return harness.ErrAnswered
		}
	}
}

func (p *pingServer) answer(n uint64, source advert) error {
	c := p.config
	if err := source.check(); err != nil {
		return atStep(StepCheckSize, err)
	}
	if n == 0 && p.takesSizeFromAdvert() && source.length > c.size {
		p.setSize(source.length)
		if err := p.openBuffer(); err != nil {
			return fmt.Errorf("cannot register memory for the client's size of %d: %w", c.size, err)
		}
	}
	if source.length > c.size {
		return atStep(StepCheckSize,
			errno.Errorf(unix.EPROTO, "the client's size is %d and this server's is %d: give both the same size=", source.length, c.size))
	}
	buffer := p.buffer
	buffer.local.Bytes = buffer.local.Bytes[:source.length]
	if c.validate {
		if err := p.memory.poison(buffer.local.Bytes); err != nil {
			return err
		}
	}

	p.faults.Before(n, buffer.local.Bytes)
	if err := p.readSource(buffer, source); err != nil {
		if n == 1 && c.serverInv && peerEnded(err) {
			err = fmt.Errorf("%w; server_inv needs a client that has a new key for each advert, which rping has not", err)
		}
		return atStep(StepRead, p.during(n, "reading the source", err))
	}
	if err := p.checkSource(buffer.local.Bytes, n); err != nil {
		return err
	}

	sink, err := p.awaitSinkAdvert(source)
	if err != nil {
		return atStep(StepAwaitSink, p.during(n, "waiting for the sink advert", err))
	}
	if sink.length < source.length {
		return errno.Errorf(unix.EPROTO, "ping %d: the client's sink has %d bytes and its source has %d", n, sink.length, source.length)
	}
	if err := p.writeSink(buffer, sink); err != nil {
		return atStep(StepWrite, p.during(n, "writing the sink", err))
	}
	p.allowPause()
	p.meter.Add(stats.Work{Iterations: 1, Payload: 2 * uint64(source.length)})
	return nil
}

func (p *pingServer) checkSource(data []byte, n uint64) error {
	if p.config.validate || p.config.verbose {
		if err := p.memory.gpu.CopyOut(data); err != nil {
			return err
		}
	}
	p.log.data("server ping data: ", data)
	if !p.config.validate {
		return nil
	}
	return checkPayload(data, n, n)
}

func (p *pingServer) awaitAdvert() (advert, error) {
	if err := p.messages.awaitMessage(); err != nil {
		return advert{}, err
	}
	a := decodeAdvert(p.messages.message[:])
	if p.log.tracing() && !p.messages.gotGoodbye() {
		p.log.trace(fmt.Sprintf("Received rkey %x addr %x len %d from peer", a.Key, a.Addr, a.length))
		p.log.trace("server received sink adv") // the module says so of the source too
	}
	return a, nil
}

func (p *pingServer) readSource(buffer dataBuffer, source advert) error {
	slot := &p.memory.slot
	// With read_inv, only the key of the last Write is left to invalidate.
	buffer = p.memory.rekey(buffer, !p.config.readInv || slot.valid)
	read := verbs.SendRequest{Op: verbs.OpRead, Remote: source.Remote}
	if p.config.readInv {
		read.Op, slot.valid = verbs.OpReadInvalidate, false
	}
	p.work.queue(read, buffer.local)
	if slot.valid {
		p.memory.invalidate(verbs.Unsignaled | verbs.Fence)
	}
	if err := p.messages.post(); err != nil {
		return err
	}
	p.log.trace("server posted rdma read req ")
	if err := p.messages.awaitWork(); err != nil {
		return err
	}
	p.log.trace("server received read complete")
	return nil
}

func (p *pingServer) awaitSinkAdvert(source advert) (advert, error) {
	if err := p.goAhead(source); err != nil {
		return advert{}, err
	}
	return p.awaitAdvert()
}

func (p *pingServer) writeSink(buffer dataBuffer, sink advert) (err error) {
	if p.config.localDMAKey {
		if buffer.local.Key, err = p.memory.pd.LocalDMAKey(); err != nil {
			return err
		}
	} else {
		buffer = p.memory.rekey(buffer, false)
	}
	tracing := p.log.tracing()
	if tracing {
		p.log.trace(fmt.Sprintf("rdma write from lkey %x laddr %x len %d", buffer.local.Key, buffer.remote.Addr, len(buffer.local.Bytes)))
	}
	p.work.queue(verbs.SendRequest{Op: verbs.OpWrite, Remote: sink.Remote}, buffer.local)
	// The go-ahead cannot overtake the Write, so they leave together. Only the trace needs the
	// module's wait between them.
	if tracing {
		if err := p.messages.postAndAwaitWork(); err != nil {
			return err
		}
		p.log.trace("server rdma write complete ")
	}
	if err := p.goAhead(sink); err != nil {
		return err
	}
	return p.messages.awaitWork()
}

// goAhead tells the client that the server is done with an advert.
func (p *pingServer) goAhead(done advert) error {
	send := verbs.SendRequest{Op: verbs.OpSend}
	if p.config.serverInv {
		send = verbs.SendRequest{Op: verbs.OpSendInvalidate, Remote: verbs.Remote{Key: done.Key}}
		if p.log.tracing() {
			p.log.trace(fmt.Sprintf("send-w-inv rkey %#x", done.Key))
		}
	}
	p.work.queue(send, p.messages.outbox)
	if err := p.messages.post(); err != nil {
		return err
	}
	p.log.trace("server posted go ahead")
	return nil
}
