package mesh

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
)

// burst is long enough for a NIC to reach its rate, and short enough not to disturb a job.
func burst() probe.Traffic {
	return probe.Traffic{Kind: krping.Bandwidth, Size: 64 << 10, Depth: 32, Warmup: 10 * time.Millisecond, Duration: 100 * time.Millisecond}
}

// measureBandwidth runs one burst at a time, to each peer that is up in turn.
func (m *Mesh) measureBandwidth(ctx context.Context) {
	for next := rand.Uint32(); timeout.Sleep(ctx, timeout.Jitter(m.options.BandwidthEvery)) == nil; next++ {
		watches := slices.DeleteFunc(slices.Clone(m.current().watches), func(w *watch) bool { return !w.snapshot().isUp() })
		if len(watches) == 0 {
			continue
		}
		w := watches[next%uint32(len(watches))]
		result := m.prober.Run(ctx, m.spec(w.snapshot().target, burst()))
		if !result.Passed() {
			result.Gbps = 0
		}
		if !result.Passed() && ctx.Err() == nil {
			m.say(zerolog.WarnLevel, "the bandwidth to %s on %s could not be measured: %v", w.peer, w.device, result.Failure)
		}
		w.mu.Lock()
		w.gbps = result.Gbps
		w.mu.Unlock()
	}
}
