package mesh

// A probe that fails connects again on another flow, and so ends up on a path that works. That would hide a bad path between
// the switches. The mesh therefore also makes short connections on ever new flows, and counts those that fail.

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// A node tries one new flow every newFlowEvery intervals, with newFlowReads Reads.
const newFlowEvery, newFlowReads = 30, 2

// tryNewFlows takes the peers that are up in turn. InfiniBand has one path to each port, so it is left out.
func (m *Mesh) tryNewFlows(ctx context.Context) {
	for next := rand.Uint32(); timeout.Sleep(ctx, timeout.Jitter(newFlowEvery*m.options.Interval)) == nil; next++ {
		watches := slices.DeleteFunc(slices.Clone(m.current().watches), func(w *watch) bool {
			s := w.snapshot()
			return !s.isUp() || s.target.transport == verbs.InfiniBand
		})
		if len(watches) > 0 {
			watches[next%uint32(len(watches))].tryNewFlow(ctx)
		}
	}
}

// tryNewFlow counts a failure only if the standing probe has gone on getting answers, since the peer may just have died.
func (w *watch) tryNewFlow(ctx context.Context) {
	before := w.snapshot()
	spec := w.mesh.spec(before.target, probe.Traffic{Kind: krping.ReadLatency, Size: readSizeOn(before.target.transport), Count: newFlowReads})
	spec.SourcePort = probe.FirstChosenPort + rand.N[uint16](1<<16-probe.FirstChosenPort)
	result := w.mesh.prober.Run(ctx, spec)
	ended := time.Now()
	if !result.Passed() && (result.Failure.IsLimit || timeout.Sleep(ctx, 2*w.interval()) != nil) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if result.Passed() {
		w.newFlows++
	} else if w.answeredAt.After(ended) && w.answers > before.answers && w.failureCount() == before.failureCount() {
		w.newFlows, w.deadFlows = w.newFlows+1, w.deadFlows+1
	}
}

func (s watchState) failureCount() (sum uint64) {
	for _, count := range s.failures {
		sum += count
	}
	return sum
}
