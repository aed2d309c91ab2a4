package agent

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

const (
	// maxBatch is twice the largest batch of the doctor.
	maxBatch = 64
	// streamPoll is how often the counts of a stream are read.
	streamPoll = 20 * time.Millisecond
)

// A batchRun is a batch of probes under way.
type batchRun struct {
	probes []*probe.Running
	stop   context.CancelFunc
}

// start returns when every probe has been started. The probes last until life ends.
func (l *link) start(life context.Context, b Batch, areEndless bool) (*batchRun, error) {
	if len(b.Specs) > maxBatch {
		return nil, errno.Errorf(unix.E2BIG, "a batch may have %d probes", maxBatch)
	}
	l.flows.close() // They hold locked memory.
	life, stop := context.WithCancel(life)
	run := &batchRun{stop: stop}
	for _, spec := range b.Specs {
		running := l.agent.prober.Start(life, spec)
		run.probes = append(run.probes, running)
		var connected <-chan struct{}
		if areEndless {
			connected = running.Connected()
		}
		select {
		case <-running.Done():
		case <-connected:
		case <-time.After(b.Stagger):
		}
	}
	return run, nil
}

func (b *batchRun) wait() (results []probe.Result) {
	defer b.stop()
	for _, running := range b.probes {
		results = append(results, running.Wait())
	}
	return results
}

// runProbes returns no result of a batch that was cut short.
func (l *link) runProbes(ctx context.Context, b Batch) ([]probe.Result, error) {
	run, err := l.start(ctx, b, false)
	if err != nil {
		return nil, err
	}
	results := run.wait()
	return results, context.Cause(ctx)
}

func (l *link) startStream(ctx context.Context, s Stream) (sum probe.Result, err error) {
	l.endStream()
	if l.stream, err = l.start(l.life, s.Batch, true); err != nil {
		return sum, err
	}
	for start := time.Now(); s.packetsIn(sum) < s.EnoughPackets && time.Since(start) < s.Limit; sum = l.stream.sum() {
		if err := timeout.Sleep(ctx, streamPoll); err != nil {
			return sum, err
		}
	}
	return sum, nil
}

func (s *Stream) packetsIn(sum probe.Result) uint64 {
	if sum.Packets == nil {
		return sum.Iterations * s.PacketsPerIteration
	}
	return sum.Packets.Sent + sum.Packets.Received
}

// sum adds up the iterations and the packets so far.
func (b *batchRun) sum() (sum probe.Result) {
	for _, running := range b.probes {
		one := running.Progress()
		sum.Iterations += one.Iterations
		if one.Packets == nil {
			continue
		}
		if sum.Packets == nil {
			sum.Packets = new(probe.Packets)
		}
		sum.Packets.Add(*one.Packets)
	}
	return sum
}

func (l *link) stopStream(context.Context, rpc.None) (rpc.None, error) {
	l.endStream()
	return rpc.None{}, nil
}

func (l *link) endStream() {
	if l.stream != nil {
		l.stream.stop()
		l.stream.wait()
	}
	l.stream = nil
}
