package krping

import "time"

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
