package dapltest

import (
	"cmp"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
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
		attr.RequestDTOs, attr.Segments, privileges = p.pipeline+1, p.op.segments, e.privileges(p.op)
	}
	pz, err := e.scope.CreatePZ(e.ia)
	if err != nil {
		return nil, err
	}
	if p.data, err = e.scope.CreateBuffer(pz, p.op.length(), privileges); err != nil {
		return nil, err
	}
	if p.inbox, err = e.scope.CreateBuffer(pz, keyLen, e.info.ReadSink); err != nil {
		return nil, err
	}
	if p.outbox, err = e.scope.CreateBuffer(pz, keyLen, kdapl.LocalRead); err != nil {
		return nil, err
	}
	if p.connection, err = e.createConnection(pz, attr); err != nil {
		return nil, err
	}
	p.local = p.data.Segments(0, p.op.size, p.op.segments)
	return p, p.PostEarly(p.inbox.All())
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

func (p *performance) stream(w dapl.Watch, f *perfStats) error {
	tally := stats.Work{Counters: p.counters(p.op), Iterations: 1}
	flags := kdapl.More // since a probe ends the Writes
	if p.op.transfer == rdmaRead {
		tally.Payload, flags = uint64(p.op.length()), 0
	}
	cpu, start := processCPU(), time.Now()
	p.Meter.StartClock()
	for posted, done := 0, 0; done < p.iterations; done++ {
		for ; posted < p.iterations && posted-done < p.pipeline && w.Err() == nil; posted++ {
			p.Before(posted)
			if err := post(p.EP, p.op.transfer, p.local, p.target, flags); err != nil {
				return err
			}
		}
		if err := w.Complete(p.Requests); err != nil {
			return err
		}
		p.Meter.Add(tally)
	}
	if p.op.transfer == rdmaWrite {
		if err := p.PostProbe(p.inbox, p.target); err != nil {
			return err
		}
		if err := w.Complete(p.Requests); err != nil {
			return err
		}
		p.Meter.Add(stats.Work{Payload: uint64(p.iterations) * uint64(p.op.length())})
	}
	p.Meter.StopClock()
	f.took, f.cpu = time.Since(start), processCPU()-cpu
	return nil
}

func (p *performance) oneByOne(w dapl.Watch, f *perfStats) error {
	// On iWARP a Write completes when TCP takes it, which is no latency of the link.
	needsConfirming := p.op.transfer == rdmaWrite && p.info.Transport == "iWARP"
	tally := stats.Work{Counters: p.counters(p.op)}
	for range p.iterations {
		switches, start := contextSwitches(), time.Now()
		err := post(p.EP, p.op.transfer, p.local, p.target, 0)
		if err == nil && needsConfirming {
			err = p.PostProbe(p.inbox, p.target)
		}
		posted := time.Now()
		if err == nil {
			err = w.Complete(p.Requests)
		}
		if err == nil && needsConfirming {
			err = w.Complete(p.Requests)
		}
		if err != nil {
			return err
		}
		tally.Took = time.Since(start)
		f.record(posted.Sub(start), tally.Took, contextSwitches() != switches)
		p.Meter.Add(tally)
	}
	return nil
}
