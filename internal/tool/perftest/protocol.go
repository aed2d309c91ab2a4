package perftest

// The order of the side channel after the negotiation. Q exchanges the keys of each QP, and K those of the first, as a barrier.
//
//	                           setting up   each size               at the end
//	write, read, atomic bw     Q Q K        run                     K report K
//	  with -b                  Q Q K        K run [K] report        K
//	send bw                    Q K Q        K run (report) [K]      K
//	write bw with immediate    Q Q K        K run [K] (report)      K
//	send lat                   Q K Q        K run                   K
//	read, atomic lat           K Q Q K      run                     K
//	write lat                  K Q Q K      run, or K run           nothing
//
// [K] is there only with -a, and (report) only with -b and a count.

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

// A test is one end, from its side channel on.
type test struct {
	// gpuMemory is nil for a test on host memory.
	gpuMemory *harness.GPUMemory
	*job
	// args is the command's, fitted to the device and the peer.
	args
	side  *channel
	stop  *harness.Stop
	scope harness.Scope
	// id is this end's in its parameters.
	id                       uint64
	peer                     peer
	page, cacheLine, pathMTU int

	device    verbs.Device
	info      verbs.DeviceInfo
	localPort verbs.Port
	pd        verbs.PD
	lanes     []*lane
	// srq is set if the lanes share their receives.
	srq verbs.SRQ

	// waiting, if set, is the context of an exchange in the place of the timeout's.
	waiting context.Context
	// shortfall is a failure that need not keep the test from ending in order.
	shortfall error
}

func (t *test) isSoftware() bool { return t.Devices.IsSoftware(t.info.Name) }

// runTest closes the side channel. data is set for a server of -R.
func (j *job) runTest(requested context.Context, device verbs.Device, side *channel, data *dispatcher) (err error) {
	t := &test{job: j, args: j.args, side: side, info: device.Info()}
	defer t.scope.Close(&err)
	t.scope.Add(side.close)
	j.update(func(p *session.Progress) {
		p.State, p.Device, p.Local, p.Peer = session.Connecting, t.info.Name, side.local, side.remote
	})
	peer := harness.Peer{Gone: func() bool { return side.latest().end != nil }}
	if t.endless {
		peer.Ask = func() { side.tell(wire.Frame{Kind: wire.Stop}) }
	}
	requested, cancel := j.faults.Watch(requested, j.Timeout)
	defer cancel()
	t.stop = harness.NewStop(requested, peer)
	defer t.stop.Close()

	if t.device, err = j.faults.Open(device); err == nil {
		err = t.run(data)
	}
	if err == nil && t.waitDestroy > 0 {
		_ = timeout.Sleep(requested, time.Duration(t.waitDestroy)*time.Second) // A stop only cuts the wait short.
	}
	if err != nil && !errors.Is(err, harness.ErrAnswered) {
		err = t.explain(err)
		side.tell(wire.Frame{Kind: wire.Failure, Payload: []byte(err.Error())})
	}
	return t.stop.Verdict(cmp.Or(err, t.shortfall), true)
}

func (t *test) run(data *dispatcher) (err error) {
	if t.localPort, err = t.findPort(); err != nil {
		return err
	}
	unpin, err := t.pin()
	if err != nil {
		return err
	}
	defer unpin()
	if !t.isSoftware() {
		place := harness.Here(t.gpu)
		t.update(func(p *session.Progress) { p.Place = place })
	}
	if err := t.negotiate(); err != nil {
		return err
	}
	if err := t.setUp(data); err != nil {
		return err
	}
	t.update(func(p *session.Progress) { p.State = session.Running })
	if !t.sends() && !t.receives() {
		return t.lendMemory()
	}
	t.printHeading()
	var last row
	for _, size := range t.sizes() {
		if last, err = t.runSize(size); err != nil {
			return err
		}
	}
	return t.finish(last)
}

// findPort lets the connection manager's choice of port stand.
func (t *test) findPort() (verbs.Port, error) {
	if err := t.checkDevice(t.info); err != nil {
		return verbs.Port{}, err
	}
	if ports, _ := t.device.Ports(); t.sideByCM && !t.given["-i"] {
		for _, port := range ports {
			if slices.Contains(port.Addrs, t.side.local.Addr()) {
				t.devicePort = port.Number
			}
		}
	}
	return portOf(t.device, t.devicePort)
}

func (t *test) setUp(data *dispatcher) error {
	if err := t.openLanes(); err != nil {
		return err
	}
	prepare, connect := t.prepareByHand, t.connectByHand
	if t.byCM {
		prepare, connect = func() error { return t.connectByCM(data) }, func() error { return nil }
	}
	isSend := t.verb == sendVerb
	for _, step := range []struct {
		isDue bool
		do    func() error
	}{
		{true, prepare}, {t.isLatency && !isSend, t.barrier}, {true, t.exchangeAllKeys}, {true, connect},
		{isSend, t.barrier}, {true, t.exchangeAllKeys}, {true, t.printSettings}, {!isSend, t.barrier},
	} {
		if !step.isDue {
			continue
		}
		if err := step.do(); err != nil {
			return err
		}
	}
	return nil
}

func (t *test) exchangeAllKeys() (err error) {
	for i := 0; i < len(t.lanes) && err == nil; i++ {
		t.lanes[i].theirs, err = t.exchangeKeys(t.lanes[i].own)
	}
	return harness.During("exchanging keys", err)
}

func (t *test) barrier() error {
	_, err := t.exchangeKeys(t.lanes[0].own)
	return harness.During("waiting for the peer to be ready", err)
}

// lastBarrier follows a run, which at the peer may go on for any time.
func (t *test) lastBarrier() error {
	return harness.During("waiting for the peer to finish", t.patiently(func() error {
		_, err := t.exchangeKeys(t.lanes[0].own)
		return err
	}))
}

// runSize returns this end's own figures.
func (t *test) runSize(size int) (own row, err error) {
	t.update(func(p *session.Progress) { p.Size = size })
	if t.warmsUp {
		if err := t.warmUp(size); err != nil {
			return own, harness.During("in the warm-up", err)
		}
	}
	if own, err = t.measure(size); err != nil {
		return own, err
	}
	if t.endless { // whose last interval has had no row
		t.holdToLimits(own)
		return own, nil
	}
	sumsUp := t.duplex && !t.sumsBothDirections()
	hasBarrier := t.allSizes && !t.isLatency && (t.usesReceives() || t.duplex)
	if hasBarrier && t.verb != sendVerb {
		err = t.lastBarrier()
	}
	var theirs *row
	if sumsUp && err == nil {
		theirs, err = t.exchangeRows(own)
	}
	if err == nil && theirs != nil && !theirs.isMeasuredAt(own.size) {
		err = errno.New(unix.EPROTO, "the peer has sent nothing: give it -b too")
	}
	if err != nil {
		return own, err
	}
	t.conclude(own, theirs)
	if t.peer.isKrpingd() && own.lost > 0 && t.iterations > 0 { // so that it fails too
		return own, t.shortfall
	}
	if hasBarrier && t.verb == sendVerb {
		err = t.lastBarrier()
	}
	return own, err
}

// finish ends an end that has measured.
func (t *test) finish(last row) (err error) {
	switch {
	case t.hasPassiveEnd() && !t.isLatency:
		if err = t.lastBarrier(); err == nil {
			_, err = t.exchangeReports(t.reportOf(last))
		}
		if err == nil {
			err = t.ifSound(t.barrier)
		}
	case t.peer.isKrpingd():
		err = t.ifSound(t.lastBarrier)
	case t.endless: // perftest never comes to its end
		err = harness.ErrAnswered
	case !t.echoes() || t.verb == sendVerb:
		err = t.lastBarrier()
	case t.iterations == 0: // perftest's timer may end later, and it would hang if its last Write got no answer
		ctx, cancel := t.UntilTimeout(t.stop)
		defer cancel()
		_, _ = t.side.receiveItem(ctx, exactly(wire.MaxFrame)) // it ends when perftest leaves
		err = context.Cause(ctx)
	}
	t.printLastRule(err)
	return err
}

// ifSound keeps the last barrier from a peer whose data has been refused, which on iWARP it may learn too late.
func (t *test) ifSound(barrier func() error) error {
	if err := t.laneFailure(); err != nil {
		return err
	}
	return barrier()
}

// lendMemory is the part of a passive server.
func (t *test) lendMemory() error {
	if t.isLatency {
		return cmp.Or(t.lastBarrier(), t.laneFailure())
	}
	t.printHeading()
	cpu := startCPUMeter()
	if err := t.lastBarrier(); err != nil {
		return err
	}
	theirs, err := t.exchangeRows(row{})
	if err == nil {
		err = t.ifSound(t.barrier)
	}
	if err != nil {
		return err
	}
	theirs.cpu = cpu.percent()
	t.countPeers(*theirs)
	t.printRow(*theirs)
	t.holdToLimits(*theirs)
	t.printLastRule(nil)
	return nil
}
