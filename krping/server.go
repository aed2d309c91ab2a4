package krping

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

func (e *endpoint) answerPings() error {
	e.watchdog.Arm() // a client that has connected owes its first ping
	for n := uint64(0); ; n++ {
		// A client that is finished leaves here, and nowhere else.
		e.betweenPings = true
		source, err := e.awaitAdvert()
		e.betweenPings = false
		if e.gotGoodbye {
			e.stopClock()
			return cmp.Or(e.awaitClose(), e.clientLeft(n))
		}
		if errors.Is(err, verbs.ErrPeerDisconnected) {
			return e.clientLeft(n)
		}
		if err != nil {
			return e.during(n, "waiting for the source advert", err)
		}
		if err := e.answerPing(n, source); err != nil {
			return err
		}
		if e.stop.Err() != nil {
			return context.Cause(e.stop)
		}
	}
}

// awaitClose follows a goodbye, and lets the client close first, as the module does.
func (e *endpoint) awaitClose() error {
	e.betweenPings = true
	e.watchdog.Arm()
	if err := e.awaitMessage(); errors.Is(err, unix.ETIMEDOUT) {
		return fmt.Errorf("the client finished, but the disconnect event never came: %w", err)
	}
	return nil
}

func (e *endpoint) clientLeft(pings uint64) error {
	unit := e.config.unit()
	switch {
	case pings < uint64(e.config.count):
		return errno.Errorf(unix.ECONNRESET, "the client left after %d of %d %ss", pings, e.config.count, unit)
	case pings == 0:
		return errno.New(unix.ECONNRESET, "the client left before its first "+unit)
	case e.peerIsKrpingd && !e.gotGoodbye:
		return errno.Errorf(unix.ECONNRESET, "the client went away after %d %ss without finishing: see its log", pings, unit)
	}
	return nil
}

func (e *endpoint) answerPing(n uint64, source advert) error {
	if source.length < 1 || source.length > e.config.size {
		return errno.Errorf(unix.EPROTO, "the client's size is %d and this server's is %d: give both the same size=",
			source.length, e.config.size)
	}
	buffer := e.data[0]
	buffer.local.Bytes = buffer.local.Bytes[:source.length]
	if e.config.validate {
		poison(buffer.local.Bytes)
	}

	e.faults.Before(n, buffer.local.Bytes)
	if err := e.readSource(buffer, source); err != nil {
		if n == 1 && e.config.serverInv && peerEnded(err) {
			err = fmt.Errorf("%w; server_inv needs a client that has a new key for each advert, which rping has not", err)
		}
		return e.during(n, "reading the source", err)
	}
	e.logData("server ping data: ", buffer.local.Bytes)
	if e.config.validate {
		if err := checkPayload(buffer.local.Bytes, n, n); err != nil {
			return err
		}
	}

	sink, err := e.awaitSinkAdvert(source)
	if err != nil {
		return e.during(n, "waiting for the sink advert", err)
	}
	if sink.length < source.length {
		return errno.Errorf(unix.EPROTO, "ping %d: the client's sink has %d bytes and its source has %d", n, sink.length, source.length)
	}
	if err := e.writeSink(buffer, sink); err != nil {
		return e.during(n, "writing the sink", err)
	}
	e.watchdog.Disarm()
	e.update(func(s *Status) { s.Iterations, s.PayloadBytes = n+1, s.PayloadBytes+2*uint64(source.length) })
	return nil
}

func (e *endpoint) awaitAdvert() (advert, error) {
	if err := e.awaitMessage(); err != nil {
		return advert{}, err
	}
	a := decodeAdvert(e.message[:])
	if e.tracing() && !e.gotGoodbye {
		e.trace(fmt.Sprintf("Received rkey %x addr %x len %d from peer", a.Key, a.Addr, a.length))
		e.trace("server received sink adv") // the module says so of the source too
	}
	return a, nil
}

func (e *endpoint) readSource(buffer dataBuffer, source advert) error {
	// With read_inv, only the key of the last Write is left to invalidate.
	buffer = e.rekey(buffer, !e.config.readInv || e.slot.valid)
	read := verbs.SendRequest{Op: verbs.OpRead, Remote: source.Remote}
	if e.config.readInv {
		read.Op, e.slot.valid = verbs.OpReadInvalidate, false
	}
	e.queue(read, buffer.local)
	if e.slot.valid {
		e.invalidate(verbs.Fence)
	}
	if err := e.post(); err != nil {
		return err
	}
	e.trace("server posted rdma read req ")
	if err := e.awaitWork(); err != nil {
		return err
	}
	e.trace("server received read complete")
	return nil
}

func (e *endpoint) awaitSinkAdvert(source advert) (advert, error) {
	if err := e.goAhead(source); err != nil {
		return advert{}, err
	}
	return e.awaitAdvert()
}

func (e *endpoint) writeSink(buffer dataBuffer, sink advert) (err error) {
	if e.config.localDMAKey {
		if buffer.local.Key, err = e.pd.LocalDMAKey(); err != nil {
			return err
		}
	} else {
		buffer = e.rekey(buffer, false)
	}
	if e.tracing() {
		e.trace(fmt.Sprintf("rdma write from lkey %x laddr %x len %d", buffer.local.Key, buffer.remote.Addr, len(buffer.local.Bytes)))
	}
	e.queue(verbs.SendRequest{Op: verbs.OpWrite, Remote: sink.Remote}, buffer.local)
	// The go-ahead cannot overtake the Write, so they leave together. Only the trace needs the
	// module's wait between them.
	if e.tracing() {
		if err := e.post(); err != nil {
			return err
		}
		if err := e.awaitWork(); err != nil {
			return err
		}
		e.trace("server rdma write complete ")
	}
	if err := e.goAhead(sink); err != nil {
		return err
	}
	return e.awaitWork()
}

// goAhead tells the client that the server is done with an advert.
func (e *endpoint) goAhead(done advert) error {
	send := verbs.SendRequest{Op: verbs.OpSend}
	if e.config.serverInv {
		send = verbs.SendRequest{Op: verbs.OpSendInvalidate, Remote: verbs.Remote{Key: done.Key}}
		if e.tracing() {
			e.trace(fmt.Sprintf("send-w-inv rkey %#x", done.Key))
		}
	}
	e.queue(send, e.outbox)
	if err := e.post(); err != nil {
		return err
	}
	e.trace("server posted go ahead")
	return nil
}
