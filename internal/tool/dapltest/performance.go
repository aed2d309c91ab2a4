package dapltest

import (
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs"
)

// A performance is one end of a performance test. The server sends the key of its buffer. The
// client does its operations at full depth, then as many again one at a time, and says that it is done.
type performance struct {
	testEnv
	*connection
	op       op
	pipeline int
	data     dapl.Buffer
	// These have the key and the client's last word. Probes land in the inbox too.
	inbox, outbox dapl.Buffer

	local  []kdapl.Segment
	target kdapl.RemoteSegment
}

func newPerformance(e testEnv) (_ dataTest, err error) {
	p := &performance{testEnv: e, op: e.ops[0]}
	attr, privileges := new(kdapl.EPAttr), kdapl.RemoteRead|kdapl.RemoteWrite
	if !e.isServer {
		p.pipeline = min(cmp.Or(e.depth, e.iterations), e.iterations, e.info.MaxDTOs-1, e.info.MaxQueueLen-1)
		if p.op.transfer == rdmaRead {
			p.pipeline = min(p.pipeline, e.info.MaxReads)
			attr.ReadsOut = p.pipeline
		}
		if p.pipeline < min(e.depth, e.iterations) {
			e.Printf("Warning: -p %d is cut to %d, the limit of adapter %s", e.depth, p.pipeline, e.info.Name)
		}
		attr.Segments, privileges = p.op.segments, e.privileges(p.op)
		if p.op.transfer == rdmaWrite && p.op.length() <= maxInline {
			attr.Inline = p.op.length()
		}
	}
	pz, err := e.scope.CreatePZ(e.ia)
	if err != nil {
		return nil, err
	}
	if p.data, err = e.scope.CreateBuffer(pz, p.op.length(), privileges|kdapl.RelaxedOrdering); err != nil {
		return nil, err
	}
	if p.inbox, err = e.scope.CreateBuffer(pz, keyLen, e.info.ReadSink); err != nil {
		return nil, err
	}
	if p.outbox, err = e.scope.CreateBuffer(pz, keyLen, kdapl.LocalRead); err != nil {
		return nil, err
	}
	if err := p.createEP(pz, attr); err != nil {
		return nil, err
	}
	p.local = p.data.Segments(0, p.op.size, p.op.segments)
	return p, p.PostEarly(p.inbox.All())
}

// maxInline is as much as makes a stream no slower.
const maxInline = 60

// createEP shortens a pipeline that the user has not chosen, if the device takes less than it says.
func (p *performance) createEP(pz *kdapl.PZ, attr *kdapl.EPAttr) (err error) {
	if !p.isServer {
		attr.RequestDTOs = p.pipeline + 1 // with a probe
	}
	p.connection, err = p.createConnection(pz, attr)
	deep, isTooDeep := errors.AsType[*verbs.DepthError](err)
	if !isTooDeep || p.isServer {
		return err
	}
	p.pipeline -= deep.Asked - deep.Most
	if p.depth > 0 || p.pipeline < 1 {
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do -p %d: the limit of adapter %s is %d for this OP", p.depth, p.info.Name, p.pipeline)
	}
	return p.createEP(pz, attr)
}

func (p *performance) listen(first int) (int, error) {
	return p.listenAll([]*connection{p.connection}, first)
}

func (p *performance) run(w dapl.Watch, peer peer) error {
	if err := p.establish(w, p.connection, peer, 0, ""); err != nil {
		return harness.During("making the data connection", err)
	}
	defer p.Meter.StopClock()
	if p.isServer {
		return p.serveBuffer(w, peer)
	}
	if err := w.Receive(p.Receives, keyLen); err != nil {
		return harness.During("waiting for the server's key", err)
	}
	p.target = decodeKey(p.inbox.Bytes, p.op.length())
	defer harness.PinNear(p.info.Device)()
	var f perfStats
	if err := p.stream(w, &f); err != nil {
		return harness.During("measuring the throughput", err)
	}
	if err := p.oneByOne(w, &f); err != nil {
		return harness.During("measuring the latency", err)
	}
	if err := p.IgnorePeerClose(p.Send(w, p.outbox.All())); err != nil {
		return harness.During("ending the test", err)
	}
	p.report(&f)
	return p.Disconnect(w)
}

// serveBuffer is the server's part. It is owed nothing while the client measures.
func (p *performance) serveBuffer(w dapl.Watch, client peer) error {
	encodeKey(p.outbox.Bytes, p.data.Remote, client.littleEndian)
	if err := p.Send(w, p.outbox.All()); err != nil {
		return harness.During("sending the key", err)
	}
	p.Meter.StartClock()
	event, err := p.Receives.Next(w.Context)
	if err = cmp.Or(err, dapl.MessageError(event, keyLen)); err != nil {
		return harness.During("waiting for the client to finish", err)
	}
	return p.Disconnect(w)
}

// repeat does the OP as many times as the test has iterations. count is told of each few, and limit
// says how many may have been started by then.
func (p *performance) repeat(w dapl.Watch, r kdapl.Repetition, count func(more uint64, now *loop.Progress) (limit int)) error {
	r.Op, r.Local, r.Remote, r.Spin = kdapl.OpWrite, p.local, p.target, p.poll
	if p.op.transfer == rdmaRead {
		r.Op = kdapl.OpRead
	}
	defer w.Disarm()
	var done uint64
	event, err := p.EP.Repeat(w.Context, r, func(now *loop.Progress) int {
		more := now.Done - done
		done = now.Done
		w.Arm()
		return count(more, now)
	})
	if err != nil {
		return cmp.Or(context.Cause(w), err)
	}
	return dapl.DTOError(event)
}

func (p *performance) tally(count uint64) (w stats.Work) {
	w.Counters.Add(p.counters(p.op), count)
	return w
}

func (p *performance) stream(w dapl.Watch, f *perfStats) error {
	r, ready := kdapl.Repetition{Depth: p.pipeline}, 0
	if p.op.transfer == rdmaWrite {
		r.Flags = kdapl.More // since a probe ends them
	}
	cpu, start := processCPU(), time.Now()
	p.Meter.StartClock()
	err := p.repeat(w, r, func(more uint64, now *loop.Progress) int {
		tally := p.tally(more)
		tally.Iterations = more
		if p.op.transfer == rdmaRead {
			tally.Payload = more * uint64(p.op.length())
		}
		p.Meter.Add(tally)
		if p.Faults == nil {
			return p.iterations
		}
		for ; ready < min(p.iterations, int(now.Done)+p.pipeline); ready++ {
			p.Before(ready)
		}
		return ready
	})
	if err == nil && p.op.transfer == rdmaWrite {
		err = p.confirm(w)
	}
	p.Meter.StopClock()
	f.took, f.cpu = time.Since(start), processCPU()-cpu
	return err
}

func (p *performance) confirm(w dapl.Watch) error {
	if err := p.PostProbe(p.inbox, p.target); err != nil {
		return err
	}
	if err := w.Complete(p.Requests); err != nil {
		return err
	}
	p.Meter.Add(stats.Work{Payload: uint64(p.iterations) * uint64(p.op.length())})
	return nil
}

func (p *performance) oneByOne(w dapl.Watch, f *perfStats) error {
	var r kdapl.Repetition
	if p.op.transfer == rdmaWrite && p.info.Transport == "iWARP" { // where it completes when TCP takes it, which is no latency of the link
		r.Probe = p.inbox.Segments(0, min(p.op.length(), 1), 1)
	}
	last := contextSwitches()
	return p.repeat(w, r, func(more uint64, now *loop.Progress) int {
		f.record(now.Posts, now.Times, contextSwitches().since(last))
		p.Meter.Add(p.tally(more))
		p.Meter.AddTimes(now.Times)
		last = contextSwitches()
		return p.iterations
	})
}
