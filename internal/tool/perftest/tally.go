package perftest

import "time"

// A span is the messages that arrived in some time.
type span struct {
	messages uint64
	elapsed  time.Duration
	// early is the most messages that were on their way when that time began, and late the most when it ended.
	early, late uint64
}

// A tally has the figures of one direction of a measurement. They count between two moments after its origin.
type tally struct {
	from, until time.Duration
	// A receiver's origin is its last look before the first arrival.
	hasBegun bool
	origin   time.Duration
	// last is the end of all, and interval is the part of all since the last cut.
	last          time.Duration
	all, interval span
	// underWay is how many messages may have been on their way at last.
	underWay uint64
	// overall has every message, in the margins too. Its time counts from start, when nothing was on its way.
	overall span
	start   time.Duration
	// samples has the times of the messages, if it has room for them. Otherwise timed sums them up.
	samples []time.Duration
	timed   span
}

// begin starts a sender's tally.
func (t *tally) begin(now time.Duration) { t.hasBegun, t.origin, t.last, t.start = true, now, now, now }

// add takes the messages that have arrived by now, and how many more may be on their way.
// It reports whether the messages count, and the time that they add.
func (t *tally) add(now time.Duration, messages, underWay uint64, times []time.Duration) (elapsed time.Duration, counts bool) {
	if !t.hasBegun {
		t.hasBegun, t.origin = true, t.last
	}
	if messages > 0 {
		t.overall.messages, t.overall.elapsed = t.overall.messages+messages, now-t.start
	}
	switch {
	case now-t.origin < t.from:
		t.last, t.underWay = now, underWay
		return 0, false
	case t.last-t.origin >= t.until:
		return 0, false
	case messages == 0:
		return 0, true
	}
	elapsed = now - t.last
	for _, s := range []*span{&t.all, &t.interval} {
		if s.messages == 0 {
			s.early = t.underWay
		}
		s.messages, s.elapsed, s.late = s.messages+messages, s.elapsed+elapsed, underWay
	}
	t.last, t.underWay = now, underWay
	if t.samples != nil {
		t.samples = append(t.samples, times...)
		return elapsed, true
	}
	for _, took := range times {
		t.timed.messages, t.timed.elapsed = t.timed.messages+1, t.timed.elapsed+took
	}
	return elapsed, true
}

// rateOf returns the messages a second of a span, and never more than the link is known to have carried.
//
// The plain quotient is wrong by the messages that had partly arrived at either end of the span. That matters when many QPs
// share a slow link. The rate of the whole run has no such error, so it is used, within the bounds that the span allows.
// On a fast link those bounds are close together, and the result is the plain quotient.
func (t *tally) rateOf(s span) float64 {
	perSecond := func(messages uint64, elapsed time.Duration) float64 {
		return float64(messages) / max(elapsed, 1).Seconds()
	}
	least, most := perSecond(s.messages-min(s.early, s.messages), s.elapsed), perSecond(s.messages+s.late, s.elapsed)
	return min(max(perSecond(t.overall.messages, t.overall.elapsed), least), most)
}

// cut ends an interval.
func (t *tally) cut() (interval span) {
	interval, t.interval = t.interval, span{}
	return interval
}
