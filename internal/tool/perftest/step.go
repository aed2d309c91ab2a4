package perftest

import (
	"cmp"
	"context"
	"time"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// One step of a lane: a run of its loop, and the counting of what has reached the peer.

const (
	// checkEvery is how often a lane on iWARP asks what has been delivered, when nothing waits for the answer.
	checkEvery = 10 * time.Millisecond
	// leastFraming is the fewest bytes that iWARP adds to a message.
	leastFraming = 20
)

// hasDelivered reports whether a lane has nothing more to send, or to wait for. Its share then goes to the other lanes.
func (m *measurement) hasDelivered(r *runner) bool {
	if r.delivered*m.perMessage < r.goal {
		return false
	}
	if r.share != nil {
		r.share.Leave()
		r.share = nil
	}
	return true
}

// step runs a lane's loop once, and counts what it has done.
func (m *measurement) step(ctx context.Context, r *runner) (moved bool, err error) {
	limit, before := m.limitOf(r), r.seen
	p := &loop.Progress{}
	if limit > r.seen.Done || m.receives() {
		p, err = r.loop.Run(ctx, limit)
		r.seen = *p
	}
	for _, c := range p.Others {
		if c.Status != verbs.Success {
			return false, m.completionError(r.lane, c)
		}
		r.credits.inFlight = false
	}
	delivered, lost := m.newlyDelivered(r)
	if lost != nil {
		return false, lost
	}
	if seen := &r.seen; delivered == 0 && seen.Started == before.Started &&
		seen.Completed == before.Completed && seen.Received == before.Received {
		return len(p.Others) > 0, cmp.Or(err, m.giveCredit(r))
	}
	if r.seen.Started > before.Started {
		r.isCovered = r.seen.Started == limit
	}
	r.marks = append(r.marks, p.Marks...)
	received := r.seen.Received - before.Received
	m.started.Add(r.seen.Started/m.perMessage - before.Started/m.perMessage)
	m.delivered.Add(delivered)
	m.received.Add(received)
	m.receivedBytes.Add(r.seen.ReceivedBytes - before.ReceivedBytes)
	if times := p.Times; !m.isWarmUp {
		if before.Done == 0 && len(times) > 0 { // The first includes the wait for the peer to start. perftest has one fewer too.
			times = times[1:]
		}
		m.count(delivered, received, times)
	}
	return true, cmp.Or(err, m.giveCredit(r))
}

// newlyDelivered returns how many more of a lane's messages are now known to have reached the peer.
func (m *measurement) newlyDelivered(r *runner) (count uint64, err error) {
	done := r.seen.Done / m.perMessage
	if m.completesEarly() && done > r.delivered {
		now := m.now()
		isAwaited := r.seen.Done >= r.goal || r.seen.Started >= r.share.Halfway()
		if !isAwaited && now-r.checkedAt < checkEvery {
			return 0, nil
		}
		each := m.size + leastFraming
		waiting := uint64((r.qp.Unacknowledged() + each - 1) / each)
		if err := r.qp.Err(); err != nil {
			return 0, err
		}
		r.checkedAt, done = now, max(done-min(waiting, done), r.delivered)
	}
	count, r.delivered = done-r.delivered, done
	return count, nil
}

// count puts messages into the figures, if they are due there.
func (m *measurement) count(delivered, received uint64, times []time.Duration) {
	m.mu.Lock()
	now, lanes := m.now(), uint64(len(m.runners)) // Each lane may have one message that has partly arrived.
	messages, underWay := received, lanes
	if m.sends() {
		done := m.delivered.Load() // It is read first, since with -e other lanes move both counts on meanwhile.
		messages, underWay = delivered, m.started.Load()-done
	}
	elapsed, counts := m.add(now, messages, underWay, times)
	if !counts {
		messages = 0
	}
	work := stats.Work{Iterations: messages, Elapsed: elapsed}
	if m.duplex && received > 0 {
		if _, counts := m.inbound.add(now, received, lanes, nil); counts && m.sumsBothDirections() {
			work.Iterations += received
		}
	}
	m.mu.Unlock()
	if counts {
		work.Counters = stats.Repeated(m.opcode(), m.size, delivered)
		work.Counters.Add(stats.Repeated(verbs.OpRecv, m.size, 1), received)
	}
	if !m.mayLoseUnseen() {
		work.Payload = work.Iterations * uint64(m.size) * uint64(m.tripParts())
	}
	m.meter.Add(work)
	if counts && m.iterations == 0 {
		m.meter.AddTimes(times)
	}
}

// sumsBothDirections reports whether this end's row has the peer's messages too, because the ends exchange no figures.
func (a *args) sumsBothDirections() bool { return a.duplex && a.usesReceives() && a.iterations == 0 }
