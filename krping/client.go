package krping

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// runClient is the whole life of a client.
func (r *run) runClient() (err error) {
	e, route, err := r.resolve()
	if err != nil {
		return err
	}
	defer func() { err = e.close(err) }()
	if err := e.open(); err != nil {
		return err
	}
	if err := e.connect(route); err != nil {
		return err
	}
	if e.config.kind() != Ping {
		return e.runConnected(e.benchmark)
	}
	return e.runConnected(func() error { return e.iterate(e.sendPing) })
}

// iterate runs a test that does one thing at a time, for as long as the command says.
func (e *endpoint) iterate(once func(n uint64) error) error {
	c, start := &e.config, time.Now()
	pause := time.NewTimer(c.interval)
	defer pause.Stop()
	timeLeft := func() time.Duration {
		if c.duration == 0 {
			return math.MaxInt64
		}
		return c.duration - time.Since(start)
	}

	for n := uint64(0); e.stop.Err() == nil; n++ {
		if err := once(n); err != nil {
			return err
		}
		if n+1 == uint64(c.count) {
			return e.sayGoodbye(nil)
		}
		if c.interval > 0 {
			pause.Reset(min(c.interval, timeLeft()))
			select {
			case <-pause.C:
			case <-e.stop.Done():
			case <-e.qp.Done():
				return e.during(n+1, "before it began", e.qp.Err())
			}
		}
		if timeLeft() <= 0 {
			return e.sayGoodbye(nil)
		}
	}
	return e.sayGoodbye(context.Cause(e.stop))
}

// sayGoodbye ends a test between iterations. Unless the server has Writes of its own to finish, no
// fate of the goodbye changes the result.
func (e *endpoint) sayGoodbye(result error) error {
	if e.config.duplex && e.config.kind() == Bandwidth && e.peerIsKrpingd {
		e.sendGoodbye()
		return cmp.Or(e.awaitDuplex(), result)
	}
	e.stopClock()
	if e.peerIsKrpingd {
		e.sendGoodbye()
	}
	return result
}

func (e *endpoint) sendGoodbye() {
	e.sentGoodbye, e.betweenPings = true, false
	encodeGoodbye(e.outbox.Bytes, e.attempt().Iterations)
	e.queue(verbs.SendRequest{Op: verbs.OpSend}, e.outbox)
	if e.post() == nil {
		_ = e.awaitWork()
	}
}

func (e *endpoint) queueAdvert(b dataBuffer) {
	advert{Remote: b.remote, length: e.config.size}.encode(e.outbox.Bytes)
	if e.tracing() {
		e.trace(fmt.Sprintf("RDMA addr %x rkey %x len %d", b.remote.Addr, b.remote.Key, e.config.size))
	}
	e.queue(verbs.SendRequest{Op: verbs.OpSend}, e.outbox)
}

func (e *endpoint) sendPing(n uint64) error {
	source, sink := e.data[0], e.data[1]
	fillPayload(source.local.Bytes, n)
	if e.config.validate {
		poison(sink.local.Bytes)
	}

	start := time.Now()
	if err := e.advertise(source); err != nil {
		if n == 0 && peerEnded(err) && e.sawFlush && !e.peerIsKrpingd {
			err = fmt.Errorf("%w; is the server's size less than %d?", err, e.config.size)
		}
		return e.during(n, "waiting for the server to read", err)
	}
	e.faults.Before(n, sink.local.Bytes)
	if err := e.advertise(sink); err != nil {
		return e.during(n, "waiting for the server to write", err)
	}
	took := time.Since(start)
	e.watchdog.Disarm()

	if e.config.validate {
		if err := compare(sink.local.Bytes, source.local.Bytes, n); err != nil {
			return err
		}
	}
	e.logData("ping data: ", sink.local.Bytes)
	e.countRound(took)
	return nil
}

// advertise offers a buffer to the server, and waits for the go-ahead that says it is done with it.
func (e *endpoint) advertise(b dataBuffer) error {
	// The module invalidates even a key that is invalid, but not every device allows that of a window.
	b = e.rekey(b, !e.config.serverInv && (e.mode == FastReg || e.slot.valid))
	e.queueAdvert(b)
	if err := e.post(); err != nil {
		return err
	}
	if err := e.awaitMessage(); err != nil {
		return err
	}
	if e.invalidated == b.remote.Key {
		e.slot.valid = false
	} else if e.config.serverInv {
		return errno.Errorf(unix.EPROTO, "the server did not invalidate key %#x: give it server_inv too", b.remote.Key)
	}
	return nil
}
