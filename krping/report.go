package krping

import (
	"cmp"
	"fmt"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
)

// report logs the module's older result line, which its awk scripts read, and then one for people.
func (b *benchmark) report() {
	kind, size, p := b.config.kind(), b.config.size, b.profile
	isLast := b.group.unfinished.Add(-1) == 0
	iterations, took := b.progress.attempt()
	if b.config.duplex && b.config.qps <= 1 { // whose clock also runs while only the peer streams
		took = cmp.Or(b.streamed, took)
	}
	if !isLast || iterations == 0 || took == 0 {
		return
	}
	perSecond := float64(iterations) / took.Seconds()
	if kind == FastRegLoop {
		b.log.print(fmt.Sprintf("fr: %d registrations in %.6f s: %.0f a second", iterations, took.Seconds(), perSecond))
		return
	}
	line := fmt.Sprintf("delta sec %d delta usec %d iter %d size %d", took/time.Second, took%time.Second/time.Microsecond, iterations, size)
	if kind != ReadLatency {
		line += fmt.Sprintf(" cycle_iters %d sum_post %d sum_poll %d sum_last_poll %d", min(b.meter.Iterations(), profiledOps), p.Posting, p.Waiting, p.LastPoll)
	}
	b.log.print(line)

	line = fmt.Sprintf("%s: %d of %d bytes in %.6f s: ", kind, iterations, size, took.Seconds())
	us := stats.Microseconds
	if l := b.progress.meter.Latency(); l.Max > 0 {
		line += fmt.Sprintf("round trip min/p50/p99/p99.9/max = %.2f/%.2f/%.2f/%.2f/%.2f us", us(l.Min), us(l.P50), us(l.P99), us(l.P999), us(l.Max))
	} else if rate := perSecond * float64(size); kind == Bandwidth {
		line += fmt.Sprintf("%.2f MB/s, %.3f Gbit/s, %.0f messages a second", rate/1e6, 8*rate/1e9, perSecond)
		if b.config.duplex {
			line += " from this end"
		}
	} else {
		line += fmt.Sprintf("%.0f rounds a second", perSecond)
	}
	b.log.print(line)
}
