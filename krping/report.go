package krping

import (
	"cmp"
	"fmt"
	"time"
)

// sampledOps is how many operations the module's cycle counts cover.
const sampledOps = 1000

// A sampler times the calls of the first operations of wlat and bw.
type sampler struct {
	on bool
	// waiting is all the time until a completion, and lastPoll that of the call that found it.
	posting, waiting, lastPoll time.Duration
}

// now does without the clock once the sampling is over.
func (s *sampler) now() time.Time {
	if s.on {
		return time.Now()
	}
	return time.Time{}
}

func (s *sampler) add(total *time.Duration, since time.Time) {
	if s.on {
		*total += time.Since(since)
	}
}

// after ends the sampling once so many operations have completed.
func (s *sampler) after(operations uint64) { s.on = s.on && operations < sampledOps }

// report logs the module's older result line, which its awk scripts read, and then one for people.
func (e *endpoint) report() {
	s, kind := e.attempt(), e.config.kind()
	took := cmp.Or(e.streamed, s.Elapsed)
	if s.Iterations == 0 || took == 0 {
		return
	}
	perSecond := float64(s.Iterations) / took.Seconds()
	if kind == FastRegLoop {
		e.log(fmt.Sprintf("fr: %d registrations in %.6f s: %.0f a second", s.Iterations, took.Seconds(), perSecond))
		return
	}
	line := fmt.Sprintf("delta sec %d delta usec %d iter %d size %d", took/time.Second, took%time.Second/time.Microsecond, s.Iterations, s.Size)
	if kind != ReadLatency {
		line += fmt.Sprintf(" cycle_iters %d sum_post %d sum_poll %d sum_last_poll %d", min(s.Iterations, sampledOps), e.posting, e.waiting, e.lastPoll)
	}
	e.log(line)

	line = fmt.Sprintf("%s: %d of %d bytes in %.6f s: ", kind, s.Iterations, s.Size, took.Seconds())
	us := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	if l, timed := e.Latency(); timed {
		line += fmt.Sprintf("round trip min/p50/p99/p99.9/max = %.2f/%.2f/%.2f/%.2f/%.2f us", us(l.Min), us(l.P50), us(l.P99), us(l.P999), us(l.Max))
	} else if rate := perSecond * float64(s.Size); kind == Bandwidth {
		line += fmt.Sprintf("%.2f MB/s, %.3f Gbit/s, %.0f messages a second", rate/1e6, 8*rate/1e9, perSecond)
		if e.config.duplex {
			line += " from this end"
		}
	} else {
		line += fmt.Sprintf("%.0f rounds a second", perSecond)
	}
	e.log(line)
}
