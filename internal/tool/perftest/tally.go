package perftest

import "time"

// A span is the messages of some time.
type span struct {
	messages uint64
	elapsed  time.Duration
}

// A tally has the figures of a measurement, which count between two moments after its origin.
type tally struct {
	from, until time.Duration
	// A receiver's origin is its first arrival.
	hasBegun bool
	origin   time.Duration
	// last is the end of all, and interval the part of it since the last cut.
	last          time.Duration
	all, interval span
	// samples has the times of the messages, if it has room for them. Otherwise timed sums them up.
	samples []time.Duration
	timed   span
}

func (t *tally) begin(now time.Duration) { t.hasBegun, t.origin, t.last = true, now, now }

// add takes the messages that have ended by now. It reports whether they count, and the time that they add.
func (t *tally) add(now time.Duration, messages uint64, times []time.Duration) (elapsed time.Duration, counts bool) {
	if !t.hasBegun && messages > 1 { // which came at some time since the last look
		t.begin(t.last)
	} else if !t.hasBegun {
		t.begin(now)
	}
	switch {
	case now-t.origin < t.from:
		t.last = now
		return 0, false
	case t.last-t.origin >= t.until:
		return 0, false
	case messages == 0:
		return 0, true
	}
	elapsed, t.last = now-t.last, now
	for _, s := range []*span{&t.all, &t.interval} {
		s.messages, s.elapsed = s.messages+messages, s.elapsed+elapsed
	}
	if t.samples != nil {
		t.samples = append(t.samples, times...)
		return elapsed, true
	}
	for _, took := range times {
		t.timed.messages, t.timed.elapsed = t.timed.messages+1, t.timed.elapsed+took
	}
	return elapsed, true
}

// cut ends an interval, if that has lasted so long.
func (t *tally) cut(length time.Duration) (interval span, isDue bool) {
	if t.interval.elapsed < length {
		return span{}, false
	}
	interval, t.interval = t.interval, span{}
	return interval, true
}
