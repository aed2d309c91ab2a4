package mesh

import (
	"slices"
	"time"
)

// One packet takes less time on a fast link than the switches add, and a rate limiter lets one packet through at once.
// A few watchers of each port therefore also time one long Read now and then. Its time depends on the rate of the link.
const (
	longReadSize = 256 << 10
	// longReadEvery is how many of the mesh's intervals pass between two long Reads.
	longReadEvery = 10
	// recentLongReads is how many long Reads the fastest is taken from.
	recentLongReads = 3
	// lockedPerPort is how much locked memory each port of a NIC must be allowed. With less, long Reads could starve the other probes.
	lockedPerPort = 4 << 20
)

// longReads returns the targets that also get a long Read. memlock is the limit of locked memory, or nil if there is none.
func longReads(targets []target, ports int, memlock *uint64) (long []target) {
	for _, t := range targets {
		hasRoom := t.isSoftware || memlock == nil || *memlock >= uint64(ports)*lockedPerPort
		if t.rank < fewWatchers && t.problem == "" && hasRoom {
			t.isLong = true
			long = append(long, t)
		}
	}
	return long
}

// fastestLongRead returns the least of the latest times, because other traffic can delay a Read but a slow link delays every Read.
// It is 0 if the probe is down.
func (s watchState) fastestLongRead() time.Duration {
	var times []time.Duration
	for back := range min(s.answers, recentLongReads) {
		times = append(times, s.recent[(s.answers-1-back)%recentAnswers])
	}
	if times == nil {
		return 0
	}
	return slices.Min(times)
}
