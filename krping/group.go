package krping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/stack"
	"github.com/krpingd/krpingd/verbs"
)

// A group is the endpoints of one test: one for each connection.
type group struct {
	endpoints []*endpoint
	start     barrier
	// window limits what the streams of a bw have on their way.
	window *loop.Window
	// gpu is nil unless the data is in a GPU.
	gpu verbs.GPU
	// These count endpoints. The last to finish reports for all.
	registered, unfinished atomic.Int32

	mu     sync.Mutex
	result error
	isCut  bool
}

// runGroup has connect open a group and make its connections, and then runs the test on them. Connecting needs twice
// the stack that the test does, so it runs on a borrowed stack.
func (r *run) runGroup(connect func(*group) (peerKind, error)) (err error) {
	var g group
	defer g.close(&err)
	peer, err := stack.Borrow(func() (peer peerKind, err error) {
		err = errno.Catch(func() error { // here, so that the error names the place of a panic
			peer, err = connect(&g)
			return err
		})
		g.share(r.config)
		return peer, err
	})
	if err != nil {
		return err
	}
	return g.run(r.stop, peer)
}

// open makes every endpoint before any connects, so that a device's limit costs the peer nothing. The
// caller calls close, whatever this returns.
func (g *group) open(r *run, device verbs.Device, mode MemMode) (err error) {
	c := r.config
	if g.gpu, err = r.openGPU(device.Info()); err != nil {
		return err
	}
	g.unfinished.Store(int32(c.connections()))
	g.start.members = c.connections()
	for index := range c.connections() {
		e := r.newEndpoint(device, mode, index)
		e.group, g.endpoints = g, append(g.endpoints, e)
		if g.gpu != nil {
			e.memory.gpu = &harness.GPUMemory{GPU: g.gpu}
		}
		if err := e.open(); err != nil && index > 0 {
			return fmt.Errorf("cannot do qps=%d: there is room for %d on device %s: %w", c.qps, index, e.memory.info.Name, err)
		} else if err != nil {
			return err
		}
	}
	if first := g.endpoints[0]; c.inline > 0 && first.work.qp.MaxInline() == 0 {
		r.log.warn(fmt.Sprintf("inline= does nothing here: it is for a NIC, and %s takes no data inline", first.memory.info.Name))
	}
	return nil
}

func (g *group) close(result *error) {
	for _, e := range g.endpoints {
		e.close(result)
	}
	if g.gpu != nil {
		*result = cmp.Or(*result, g.gpu.Close())
	}
}

// share gives each connection its share of the test, with the options that the ends have agreed.
func (g *group) share(agreed *config) {
	for i, e := range g.endpoints {
		*e.config = agreed.shareOf(i)
	}
}

// run runs the test on all connections at once.
func (g *group) run(stop context.Context, peer peerKind) error {
	if len(g.endpoints) == 1 {
		return g.endpoints[0].run(stop, peer)
	}
	var running sync.WaitGroup
	for _, e := range g.endpoints {
		running.Go(func() {
			defer g.start.leave()
			if err := errno.Catch(func() error { return e.run(stop, peer) }); err != nil {
				g.ended(stop, fmt.Errorf("connection %d of %d: %w", e.index+1, len(g.endpoints), err), e.messages.gotGoodbye())
			}
		})
	}
	running.Wait()
	return g.result
}

// ended keeps the result that says most. A failure ends the other connections, at this end and so at the peer,
// unless that is ending them anyway.
func (g *group) ended(stop context.Context, err error, peerIsEnding bool) {
	weight := func(err error) int {
		switch {
		case err == nil:
			return 0
		case errors.Is(err, context.Cause(stop)):
			return 1
		case errors.Is(err, verbs.ErrDisconnected):
			return 2
		case errno.Of(err) == unix.ECONNRESET:
			return 3
		}
		return 4
	}
	g.mu.Lock()
	isFirstFailure := !g.isCut && weight(err) > 1 && !peerIsEnding
	g.isCut = g.isCut || isFirstFailure
	if weight(err) > weight(g.result) {
		g.result = err
	}
	g.mu.Unlock()
	for i := 0; isFirstFailure && i < len(g.endpoints); i++ {
		g.endpoints[i].work.qp.Disconnect()
	}
}
