package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

// A row is the figures of one size.
type row struct {
	size             int
	iterations, lost uint64
	// rate and peak are in messages a second. perftest shows a peak that it has not looked for as 0.
	rate, peak float64
	cpu        float64
	// samples are those of a latency test with a count, as they came.
	samples []time.Duration
}

func (r row) bytesPerSecond() float64 { return r.rate * float64(r.size) }

// bandwidthRow takes a span of the tally, and the same span of the inbound tally.
func (m *measurement) bandwidthRow(own, inbound span) row {
	r := row{size: m.messageSize(), iterations: own.messages, rate: m.rateOf(own)}
	if m.swapsReceipts() && m.sends() && m.peersRate < r.rate {
		r.rate = max(m.peersRate, 0)
	}
	if m.sumsBothDirections() {
		r.iterations, r.rate = r.iterations+inbound.messages, r.rate+m.inbound.rateOf(inbound)
	}
	return r
}

// messageSize believes the messages, since an old peer may have another -s.
func (m *measurement) messageSize() int {
	if received := m.received.Load(); !m.sends() && received > 0 {
		return int(m.receivedBytes.Load()/received) - verbs.GRHLen*int(one(m.datagrams))
	}
	return m.size
}

func (m *measurement) row() (row, error) {
	if m.all.messages == 0 && !m.isLatency { // On a very slow link, every message may have arrived within the first margin.
		m.all = m.overall
		m.meter.Add(stats.Work{Iterations: m.all.messages, Payload: m.all.messages * uint64(m.size), Elapsed: m.all.elapsed})
	}
	if silence := m.origin + m.until - m.last; m.isTimed() && m.datagrams && !m.sends() && silence > 0 { // It is part of the time that counts.
		m.all.elapsed += silence
		m.meter.Add(stats.Work{Elapsed: silence})
	}
	lost, err := m.countMissing()
	if err == nil {
		err = m.swapReceipts()
	}
	if err != nil {
		return row{}, err
	}
	r := m.bandwidthRow(m.all, m.inbound.all)
	r.lost = lost
	switch {
	case r.iterations == 0, m.isLatency && m.iterations == 0 && m.timed.messages == 0:
		return r, errno.New(unix.ETIMEDOUT, "no message completed in the time that counts: give a longer -D, or a smaller -s or -Q")
	case m.isLatency && m.iterations == 0:
		r.rate = float64(m.timed.messages) / m.timed.elapsed.Seconds()
	case m.isLatency:
		r.samples = m.samples
	case m.seeksPeak():
		r.peak = max(peakRate(m.mergedMarks())/float64(m.perMessage), r.rate)
	}
	m.settleResult(r)
	return r, nil
}

// settleResult makes the rate in the session's result that of the row.
func (m *measurement) settleResult(r row) {
	switch {
	case m.mayLoseUnseen():
		m.countReceived(r, m.interval.elapsed)
	case !m.isLatency && r.rate > 0:
		m.meter.Add(stats.Work{Elapsed: time.Duration(float64(r.iterations)/r.rate*float64(time.Second)) - m.all.elapsed})
	}
}

// countMissing fails a test with a count that has not had it. Under -D, a loss of datagrams only shows in the result.
func (m *measurement) countMissing() (lost uint64, err error) {
	sent, received := m.goal*uint64(m.qps), m.received.Load()
	if m.news.finished != nil {
		sent = *m.news.finished
	}
	if !m.receives() || m.iterations == 0 && (m.news.finished == nil || m.isLatency) { // Its last message may be on its way.
		return 0, nil
	}
	lost = sent - min(received, sent)
	if m.datagrams {
		m.noteLost(lost)
	}
	if lost == 0 || m.iterations == 0 {
		return lost, nil
	}
	if !m.datagrams {
		return lost, errno.Errorf(unix.EPROTO, "the peer finished after %d of %d messages", received, sent)
	}
	loss := errno.Errorf(unix.ETIMEDOUT, "%d of %d datagrams were lost%s", lost, sent, m.cureForLoss())
	if m.all.messages == 0 {
		return lost, loss
	}
	m.shortfall = cmp.Or(m.shortfall, loss)
	return lost, nil
}

// mergedMarks has the counts of all lanes together.
func (m *measurement) mergedMarks() []loop.Mark {
	var all []loop.Mark
	for _, r := range m.runners {
		// What a lane has started is known only at its next mark, and was started after this one.
		for i, mark := range r.marks {
			step := mark
			if i > 0 {
				step.Completed -= r.marks[i-1].Completed
			}
			step.Started = r.marks[min(i+1, len(r.marks)-1)].Started - mark.Started
			all = append(all, step)
		}
	}
	slices.SortStableFunc(all, func(a, b loop.Mark) int { return cmp.Compare(a.At, b.At) })
	var started, completed uint64
	for i, step := range all {
		completed += step.Completed
		all[i].Started, all[i].Completed = started, completed
		started += step.Started
	}
	return all
}

// peakRate is the best rate from any post to any later completion, in messages a second. perftest tries every pair.
// This finds the pair that most outdoes the best rate so far, until none does (Dinkelbach's method).
func peakRate(marks []loop.Mark) (best float64) {
	for {
		var from, bestFrom, bestTo loop.Mark
		surplus := func(from, to loop.Mark) float64 {
			return float64(to.Completed) - float64(from.Started) - best*(to.At-from.At).Seconds()
		}
		for i, to := range marks {
			if i > 0 && to.At > from.At && surplus(from, to) > surplus(bestFrom, bestTo) {
				bestFrom, bestTo = from, to
			}
			if i == 0 || surplus(to, to) > surplus(from, to) {
				from = to
			}
		}
		rate := (float64(bestTo.Completed) - float64(bestFrom.Started)) / (bestTo.At - bestFrom.At).Seconds()
		if !(rate > best) {
			return best
		}
		best = rate
	}
}

// latencies are in microseconds.
type latencies struct {
	least, most, typical, mean, deviation, p99, p999 float64
}

// outliers is how many of the slowest samples perftest leaves out of its figures.
const outliers = 2

// summarize has perftest's formulas, but that most is the slowest of all, and the deviation is not cut to whole microseconds.
func summarize(sorted []time.Duration, parts float64) latencies {
	at := func(i int) float64 { return stats.Microseconds(sorted[i]) / parts }
	count := len(sorted) - outliers
	l := latencies{
		least: at(0), most: at(len(sorted) - 1), typical: (at((count-1)/2) + at(count/2)) / 2,
		p99: at(int(math.Ceil(float64(count) * 0.99))), p999: at(int(math.Ceil(float64(count) * 0.999))),
	}
	for i := range count {
		l.mean += at(i) / float64(count)
	}
	for i := range count {
		l.deviation += (at(i) - l.mean) * (at(i) - l.mean) / float64(count)
	}
	l.deviation = math.Sqrt(l.deviation)
	return l
}

// tripParts is 2 where perftest shows half of a round trip.
func (a *args) tripParts() float64 { return 1 + float64(one(a.echoes())) }

func (a *args) reportOf(r row) wire.Report {
	return wire.Report{
		Size: uint64(r.size), Iterations: r.iterations, Peak: r.peak * float64(r.size) / a.unit(), Average: r.bytesPerSecond() / a.unit(), Mpps: r.rate / 1e6,
	}
}

// rowOf goes by the message rate, which has one unit whatever the peer shows.
func rowOf(report wire.Report) row {
	r := row{size: int(report.Size), iterations: report.Iterations, rate: report.Mpps * 1e6}
	if report.Average > 0 {
		r.peak = min(report.Peak/report.Average, 1e9) * r.rate
	}
	return r
}

// isMeasuredAt tells a peer's report from the uninitialised memory that a passive perftest sends, which may parse.
// A pointer is a huge count, or a tiny rate. A true rate is 0 where perftest has failed to measure its CPU's clock.
func (r row) isMeasuredAt(size int) bool {
	return r.size == size && r.iterations > 0 && r.iterations < 1<<40 && (r.rate == 0 || r.rate > 1e-9)
}

// countPeers gives a passive end the result of its peer.
func (t *test) countPeers(r row) {
	t.update(func(p *session.Progress) { p.Size = r.size })
	if r.rate > 0 {
		elapsed := min(float64(r.iterations)/r.rate, 1e9) * float64(time.Second)
		t.meter.Add(stats.Work{Iterations: r.iterations, Payload: r.iterations * uint64(r.size), Elapsed: time.Duration(elapsed)})
	}
}

// conclude shows a row, with the peer's if it has sent one, and holds it to the bounds.
func (t *test) conclude(own row, theirs *row) {
	sum := own
	if theirs != nil {
		scale := float64(theirs.size) / float64(own.size)
		sum.rate, sum.peak = sum.rate+theirs.rate*scale, sum.peak+theirs.peak*scale
		// The result has both directions, in this end's time.
		t.meter.Add(stats.Work{Payload: uint64(min(theirs.bytesPerSecond()*float64(own.iterations)/max(own.rate, 1e-9), 1<<62))})
	}
	if t.allSizes {
		size := session.Size{Size: own.size, Iterations: own.iterations, Gbps: sum.bytesPerSecond() * 8 / 1e9, Latency: t.Latency()}
		t.update(func(p *session.Progress) { p.Sizes = append(p.Sizes, size) })
	}
	t.printRow(sum)
	if theirs != nil && t.showsBoth {
		t.printDirections(own, *theirs)
	}
	t.holdToLimits(sum)
}

func (t *test) holdToLimits(sum row) {
	t.holdTo(t.leastBandwidth, sum.bytesPerSecond()/t.unit(), "Error: BW result is below bw limit", "-w", t.unitName()+"/s")
	t.holdTo(t.leastRate, sum.rate/1e6, "Error: Msg rate  is below msg_rate limit", "-y", "Mpps")
}

func (t *test) holdTo(least, figure float64, complaint, flag, unit string) {
	if figure < least && !errors.Is(t.shortfall, unix.ERANGE) {
		t.session.Warn(complaint)
		t.shortfall = cmp.Or(t.shortfall, errno.Wrap(unix.ERANGE, fmt.Errorf("%.6g %s is below %s %g", figure, unit, flag, least)))
	}
}

// A cpuMeter times the whole process.
type cpuMeter struct {
	start time.Time
	used  time.Duration
}

func startCPUMeter() cpuMeter {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // it fails only for a bad address
	return cpuMeter{time.Now(), time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
}

func (m cpuMeter) percent() float64 {
	now := startCPUMeter()
	return 100 * float64(now.used-m.used) / float64(now.start.Sub(m.start))
}
