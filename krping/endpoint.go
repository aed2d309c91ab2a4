package krping

import (
	"context"
	"fmt"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// An endpoint is what the protocol of any test works with, at one end of one connection. Each part
// owns its state, and a test keeps its own in a type of its own.
type endpoint struct {
	config   *config
	progress *progress
	meter    *stats.Meter
	log      *logger
	faults   *fault.Injector

	memory   *memory
	work     *workQueue
	messages *mailbox
	ending   *ending

	// test is the protocol, from the connection on.
	test func() error
}

// newEndpoint checks that the device can do the test, and takes no resources yet.
func (r *run) newEndpoint(device verbs.Device) (*endpoint, error) {
	info := device.Info()
	mode, err := r.config.modeOn(info)
	if err != nil {
		return nil, err
	}
	r.progress.update(func(s *Status) { s.Device, s.MemMode = info.Name, mode })
	if mode == FastReg {
		r.log.trace(fmt.Sprintf("Fastreg supported - device_cap_flags %#x", uint32(info.Features)))
	}
	e := &endpoint{config: r.config, progress: r.progress, meter: &r.progress.meter, log: r.log, faults: r.faults}
	e.work = &workQueue{poll: r.config.poll, log: r.log}
	e.memory = &memory{device: device, info: info, mode: mode, work: e.work, log: r.log}
	e.messages = &mailbox{work: e.work, meter: e.meter, log: e.log}
	e.ending = &ending{config: r.config, messages: e.messages, meter: e.meter}
	return e, nil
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
	err := e.messages.open(e.memory)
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
		return client.run, err
	case kind == Ping:
		server, err := newPingServer(e)
		return server.run, err
	}
	return (&benchmark{endpoint: e}).run, nil
}

func (e *endpoint) openQueues() error {
	sendDepth, signaled := max(e.config.txDepth, pingDepth), pingDepth
	if kind := e.config.kind(); kind == Bandwidth || kind == FastRegLoop {
		sendDepth++ // for a probe
		signaled = sendDepth
	}
	sendDepth = min(sendDepth+1, e.memory.info.Limits.QueueDepth) // with a stop request
	if err := e.work.open(e.memory.device, e.memory.pd, sendDepth, signaled+pingDepth); err != nil {
		return err
	}
	e.meter.Packets.Watch(e.work.qp)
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

// run runs the test on a connected endpoint, disconnects, and returns the verdict. request is the
// one that a server has accepted.
func (e *endpoint) run(requested context.Context, peer peerKind, request verbs.Request) (err error) {
	if err := e.messages.connected(peer, e.config.role); err != nil {
		return err
	}
	var scope harness.Scope
	defer scope.Close(&err)
	stop := e.ending.watch(requested)
	defer stop.Close()
	e.work.watch = e.config.Watch(stop, &scope)

	err = e.test()
	e.meter.StopClock()
	iterations, _ := e.progress.attempt()
	err = e.ending.verdict(err, iterations)

	e.work.qp.Disconnect()
	e.log.traceEvent(disconnected, request)
	e.log.trace("krping: DISCONNECT EVENT...")
	e.work.traceRest()
	return err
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
