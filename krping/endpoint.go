package krping

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// An endpoint is what the protocol of any test works with, at one end of one connection. Each part
// owns its state, and a test keeps its own in a type of its own.
type endpoint struct {
	// config is the test's, with this connection's share of the count.
	config *config
	// index is its place among the test's connections.
	index int
	// request is the one that a server has accepted.
	request  verbs.Request
	progress *progress
	meter    *stats.Part
	group    *group
	log      *logger
	faults   *fault.Injector

	memory   *memory
	work     *workQueue
	messages *mailbox
	ending   *ending

	// test is the protocol, from the connection on.
	test func() error
}

// newEndpoint takes no resources yet.
func (r *run) newEndpoint(device verbs.Device, mode MemMode, index int) *endpoint {
	e := &endpoint{config: new(*r.config), index: index, progress: r.progress, meter: r.progress.meter.NewPart(), log: r.log, faults: r.faults}
	e.work = &workQueue{poll: r.config.poll, log: r.log}
	e.memory = &memory{device: device, info: device.Info(), mode: mode, work: e.work, log: r.log}
	e.messages = &mailbox{work: e.work, meter: e.meter, log: e.log}
	e.ending = &ending{config: e.config, messages: e.messages, meter: e.meter}
	return e
}

// open makes all that the endpoint needs to connect. The caller calls close, whatever this returns.
func (e *endpoint) open() error {
	if err := e.memory.open(); err != nil {
		return err
	}
	if err := e.openQueues(); err != nil {
		return err
	}
	e.log.trace("krping: krping_setup_buffers called on cb " + pointer(e))
	err := e.messages.open(e.memory, e.config)
	if err == nil {
		e.test, err = e.newTest()
	}
	if err != nil {
		return fmt.Errorf("cannot register memory: %w", err)
	}
	e.log.trace("krping: allocated & registered buffers...")
	return e.messages.postFirstReceive()
}

func (e *endpoint) newTest() (func() error, error) {
	switch kind, role := e.config.kind(), e.config.role; {
	case kind == Ping && role == Client:
		client, err := newPingClient(e)
		return func() error { return e.afterWarmup(client.run) }, err
	case kind == Ping:
		server, err := newPingServer(e)
		return func() error { return e.afterWarmup(server.run) }, err
	}
	return (&benchmark{endpoint: e}).run, nil
}

// workDepth is the room in the send queue for the test's own work. Only bw and fr post more than pingDepth requests at
// once. On a software device the unused slots would be a large part of a session's memory, so the other tests get a
// deeper queue there only if txdepth= changes the default.
func (e *endpoint) workDepth() int {
	c := e.config
	if !c.postsMany() && e.memory.info.Provider != kernelProvider && c.txDepth == defaults().txDepth {
		return pingDepth
	}
	return max(c.txDepth, pingDepth)
}

func (c *config) postsMany() bool { return c.kind() == Bandwidth || c.kind() == FastRegLoop }

func (e *endpoint) openQueues() error {
	c, info := e.config, e.memory.info
	sendDepth, signaled := min(e.workDepth()+otherSends, info.Limits.QueueDepth), pingDepth
	if c.postsMany() {
		signaled = sendDepth
	}
	queues := verbs.QPConfig{PD: e.memory.pd, SendDepth: sendDepth, RecvDepth: c.inboxes(), MaxInline: c.inlineWanted()}
	err := e.work.open(e.memory.device, queues, min(signaled+c.inboxes()+otherSends, info.Limits.CQDepth))
	if deep, ok := errors.AsType[*verbs.DepthError](err); ok {
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do txdepth=%d: the limit of device %s is %d", c.txDepth, info.Name, deep.Most-otherSends)
	} else if err != nil {
		return err
	}
	if most := e.work.qp.MaxInline(); most > 0 && c.inline > most {
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do inline=%d: the limit of device %s is %d", c.inline, info.Name, most)
	}
	e.progress.meter.Packets.Watch(e.work.qp)
	return nil
}

// renewQueues replaces a QP whose one attempt to connect has failed.
func (e *endpoint) renewQueues() error {
	if err := e.work.close(); err != nil {
		return err
	}
	if err := e.openQueues(); err != nil {
		return err
	}
	return e.messages.postFirstReceive()
}

// close frees everything. Its failure becomes the result of a test that had none.
func (e *endpoint) close(result *error) {
	e.log.trace("krping_free_buffers called on cb " + pointer(e))
	e.memory.scope.Add(e.work.close) // so that no work uses the memory when it is freed
	e.memory.scope.Close(result)
}

// run runs the test on a connected endpoint, disconnects, and returns the verdict.
func (e *endpoint) run(requested context.Context, peer peerKind) (err error) {
	if err := e.messages.connected(peer, e.config.role); err != nil {
		return err
	}
	unpin, err := e.pin()
	if err != nil {
		return err
	}
	defer unpin()
	if e.index == 0 && e.memory.info.Provider == kernelProvider {
		place := harness.Here(e.group.gpu)
		e.progress.update(func(s *Status) { s.Place = place })
	}
	var scope harness.Scope
	defer scope.Close(&err)
	stop := e.ending.watch(requested)
	defer stop.Close()
	e.work.watch = e.config.Watch(stop, &scope)

	err = e.test()
	e.meter.StopClock()
	err = e.ending.verdict(err, e.meter.Iterations())

	e.work.qp.Disconnect()
	e.log.traceEvent(disconnected, e.request)
	e.log.trace("krping: DISCONNECT EVENT...")
	e.work.traceRest()
	return err
}

// pin leaves alone, unless it is told, an end that is not worth a thread: it measures nothing, or only waits.
func (e *endpoint) pin() (unpin func(), err error) {
	switch c := e.config; {
	case c.cpu != unset:
		return c.pinToCPU()
	case c.kind() == Ping, c.role == Server && c.kind() != WriteLatency && !c.duplex && c.op != verbs.OpSend:
		return func() {}, nil
	}
	return harness.PinNear(e.memory.info.Name), nil
}

func (c *config) pinToCPU() (unpin func(), err error) {
	unpin, err = harness.PinTo(c.cpu)
	return unpin, harness.During(fmt.Sprint("cannot do cpu=", c.cpu), err)
}

// takesSizeFromAdvert reports whether this is a server that has had no other word of the size.
func (e *endpoint) takesSizeFromAdvert() bool {
	return e.config.role == Server && !e.config.sizeGiven && !e.messages.peerIsKrpingd()
}

func (e *endpoint) setSize(size int) {
	e.config.size = size
	e.progress.update(func(s *Status) { s.Size = size })
}

// allowPause lets a server wait for its client's next iteration with no timeout, unless it has steady.
func (e *endpoint) allowPause() {
	if !e.config.steady {
		e.work.watch.Disarm()
	}
}

// during says where in the protocol err happened.
func (e *endpoint) during(n uint64, what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %d, %s: %w", e.config.unit(), n, what, err)
}
