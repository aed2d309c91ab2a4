package stats

import (
	"math"
	"math/bits"
	"time"
)

// A histogram has the buckets of an HdrHistogram with two significant digits. It does not use that library, which
// allocates all 36 KiB of buckets at once and copies them twice for a summary. The times of one test fall in only a few
// of the pages below, and a daemon may run thousands of tests.
const (
	// Page 0 counts each time below bucketsInPage nanoseconds. Each later page covers one power of two.
	bucketBits    = 7
	bucketsInPage = 1 << bucketBits
	// longestTime is about 73 minutes. A longer time is counted in the last bucket.
	longestTime = 1<<42 - 1
	pageCount   = 42 - bucketBits + 1
)

type page [bucketsInPage]uint64

// A histogram allocates each page when the first time falls in it. Its zero value is empty.
type histogram struct {
	min, max time.Duration
	count    uint64
	pages    *[pageCount]*page
}

func (h *histogram) record(d time.Duration) {
	if h.pages == nil {
		h.pages, h.min = new([pageCount]*page), d
	}
	h.min, h.max = min(h.min, d), max(h.max, d)
	h.count++
	nanoseconds := uint64(min(max(d, 0), longestTime))
	number := bits.Len64(nanoseconds >> bucketBits)
	if h.pages[number] == nil {
		h.pages[number] = new(page)
	}
	h.pages[number][nanoseconds>>max(number-1, 0)%bucketsInPage]++
}

// longestIn returns the longest time that a bucket counts.
func longestIn(pageNumber, bucket int) time.Duration {
	if pageNumber == 0 {
		return time.Duration(bucket)
	}
	return time.Duration(bucketsInPage+bucket+1)<<(pageNumber-1) - 1
}

// percentiles returns the time at each percentile. The percentiles must be in ascending order.
func (h *histogram) percentiles(percents [3]float64) (times [3]time.Duration) {
	found, seen := 0, uint64(0)
	rank := func() uint64 { return max(uint64(math.Round(percents[found]/100*float64(h.count))), 1) }
	due := rank()
	for number, p := range h.pages {
		for bucket := 0; p != nil && bucket < bucketsInPage; bucket++ {
			for seen += p[bucket]; seen >= due; due = rank() {
				times[found] = min(max(longestIn(number, bucket), h.min), h.max)
				found++
				if found == len(percents) {
					return times
				}
			}
		}
	}
	return times
}

// summarize allocates nothing, and reads no more bytes than a copy of the pages would.
func (h *histogram) summarize() Latency {
	if h.count == 0 {
		return Latency{}
	}
	times := h.percentiles([...]float64{50, 99, 99.9})
	return Latency{Min: h.min, P50: times[0], P99: times[1], P999: times[2], Max: h.max}
}
