package perftest

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
)

var (
	errPeerLeft  = errno.New(unix.ECONNRESET, "the peer closed the side channel: see its output")
	errOutOfTurn = errno.New(unix.EPROTO, "the peer sent more on the side channel than its turn allows")
)

// A transport carries a side channel: TCP, or a connection of the connection manager.
type transport interface {
	// send may be called from any goroutine. It gives up when ctx ends.
	send(ctx context.Context, message []byte) error
	// receive returns what has come next, which is valid until the next call.
	receive(ctx context.Context) ([]byte, error)
	// close follows the last receive.
	close() error
}

// news is what the peer has said out of turn.
type news struct {
	beats, arrived, receipts uint64
	// peersRate is that of the last receipt.
	peersRate float64
	// finished is the count of all that it has posted, once it has.
	finished    *uint64
	askedToStop bool
	// hasItem says that it has come to its next exchange.
	hasItem bool
	// end is why nothing more will come.
	end error
}

// A channel is the side channel. Its goroutine reads all the time, so that a test hears of its peer's end.
type channel struct {
	transport     transport
	local, remote netip.AddrPort
	stopReading   context.CancelFunc
	reading       sync.WaitGroup
	// changed has a value when the rest may have.
	changed chan struct{}

	// lastItem is when this end last began to send one. It is the test's own.
	lastItem time.Time

	mu     sync.Mutex
	framed bool
	// items has the bytes of items that have come, and partial the start of a frame.
	items, partial []byte
	news           news
}

func newChannel(t transport, local, remote netip.AddrPort) *channel {
	ctx, cancel := context.WithCancel(context.Background())
	c := &channel{transport: t, local: local, remote: remote, stopReading: cancel, changed: make(chan struct{}, 1)}
	c.reading.Go(func() {
		err := errno.Catch(func() error { return c.read(ctx) })
		_ = c.change(func() error { return err }) // the reader of the news gets it
	})
	return c
}

func (c *channel) close() error {
	c.stopReading()
	c.reading.Wait()
	return c.transport.close()
}

func (c *channel) staysOnHost() bool {
	return c.local.Addr().IsLoopback() || c.local.Addr() == c.remote.Addr()
}

func (c *channel) read(ctx context.Context) error {
	for {
		data, err := c.transport.receive(ctx)
		if err != nil {
			return err
		}
		if err := c.change(func() error { return c.take(data) }); err != nil {
			return err
		}
	}
}

// change calls act with the lock held. Its error ends the channel.
func (c *channel) change(act func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.news.end = cmp.Or(c.news.end, act())
	select {
	case c.changed <- struct{}{}:
	default:
	}
	return c.news.end
}

func (c *channel) take(data []byte) error {
	if !c.framed {
		return c.takeFrame(wire.Frame{Kind: wire.Item, Payload: data})
	}
	c.partial = append(c.partial, data...)
	for {
		frame, length, err := wire.CutFrame(c.partial)
		if length == 0 {
			return err
		}
		if err := c.takeFrame(frame); err != nil {
			return err
		}
		c.partial = c.partial[length:]
	}
}

func (c *channel) takeFrame(frame wire.Frame) (err error) {
	switch frame.Kind {
	case wire.Item:
		c.items = append(c.items, frame.Payload...)
		if len(c.items) > 2*wire.MaxFrame {
			return errOutOfTurn
		}
	case wire.Beat:
		c.news.beats++
	case wire.Arrived:
		c.news.arrived, err = frame.Count()
	case wire.Finished:
		c.news.finished = new(uint64)
		*c.news.finished, err = frame.Count()
	case wire.Receipt:
		var bits uint64
		bits, err = frame.Count()
		c.news.peersRate = math.Float64frombits(bits)
		c.news.receipts++
	case wire.Stop:
		c.news.askedToStop = true
	case wire.Failure:
		return errno.New(unix.ECONNRESET, "the peer gave up: "+escape.Peer(frame.Payload))
	}
	return err
}

// useFrames follows the parameters, if both ends are krpingd.
func (c *channel) useFrames() {
	_ = c.change(func() error { // whose error the next wait gives
		early := c.items
		c.framed, c.items = true, nil
		err := c.take(early)
		if err != nil && errors.Is(c.news.end, errPeerLeft) { // so it said why first
			c.news.end = nil
		}
		return err
	})
}

func (c *channel) latest() news {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := c.news
	n.hasItem = len(c.items) > 0
	return n
}

// forgetCounts comes before the barrier that starts a size.
func (c *channel) forgetCounts() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.news.arrived, c.news.finished = 0, nil
}

func (c *channel) isFramed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.framed
}

func (c *channel) sendItem(ctx context.Context, item []byte) error {
	c.lastItem = time.Now()
	if c.isFramed() {
		item = wire.Frame{Kind: wire.Item, Payload: item}.Encode()
	}
	if err := c.transport.send(ctx, item); err != nil {
		return cmp.Or(c.latest().end, err)
	}
	return nil
}

// tell does nothing unless the peer is krpingd. If it fails, so will the next exchange.
func (c *channel) tell(frame wire.Frame) {
	const limit = time.Second
	if c.isFramed() {
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		_ = c.transport.send(ctx, frame.Encode())
	}
}

// A measure returns the length of the item that begins so, as far as that shows.
type measure func(start []byte) int

func exactly(length int) measure { return func([]byte) int { return length } }

func (c *channel) receiveItem(ctx context.Context, length measure) ([]byte, error) {
	for {
		if item, err := c.cutItem(length); item != nil || err != nil {
			return item, err
		}
		select {
		case <-c.changed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *channel) cutItem(length measure) (item []byte, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := length(c.items)
	switch {
	case len(c.items) >= n:
		item, c.items = c.items[:n:n], c.items[n:]
		return item, nil
	case len(c.items) > 0 && errors.Is(c.news.end, errPeerLeft):
		return nil, errno.Errorf(unix.ECONNRESET, "the peer closed the side channel after %d of %d bytes", len(c.items), n)
	}
	return nil, c.news.end
}
