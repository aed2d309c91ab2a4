package perftest

// When a measurement ends, other than by its count.

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

const (
	beatEvery = 250 * time.Millisecond
	// inTransit is how long after the peer's last word on the side channel its last message may still come.
	inTransit = 500 * time.Millisecond
	// timerSlack is the most by which the peer's timer of -D may end sooner than this end's.
	timerSlack = time.Second
	// peerOverrun is how long after -D this end still serves a real perftest, whose queues may hold far more.
	peerOverrun = 3 * time.Second
	// datagramPatience is the silence after which a datagram counts as lost, if nothing else tells.
	datagramPatience = 3 * time.Second
	// listenEvery keeps the side channel's lock out of most steps.
	listenEvery = 20 * time.Microsecond
)

// supervision is guarded by the measurement's lock. Times count from its epoch.
type supervision struct {
	lastMove, lastBeat, lastListen time.Duration
	// lastLook is when the last round of steps ended. A round that finds nothing shows that nothing had arrived by then.
	lastLook time.Duration
	hasMoved bool
	news     news
	// isEnding says that each lane is to post one last message, whose completion covers all before it.
	isEnding, hasToldCount bool
	endingSince            time.Duration
	// lanesEnding counts those that have had their last goal, and lastTotal is the sum of those, in messages.
	lanesEnding int
	lastTotal   uint64
	throttle
	receipts
}

func (m *measurement) begin(now time.Duration) {
	m.lastMove, m.lastBeat, m.lastListen, m.pacedFrom = now, now, now, now
	barrier := m.side.lastItem.Sub(m.epoch) // No message of the peer's comes before the barrier.
	m.start, m.last, m.underWay, m.until = barrier, barrier, uint64(len(m.runners)), endlessGoal
	if m.isTimed() {
		margin := time.Duration(m.margin) * time.Second
		m.from, m.until = margin, m.duration()-margin
	}
	m.lastLook = barrier
	m.inbound = tally{from: m.from, until: m.until, start: barrier, last: barrier, underWay: m.underWay}
	if m.sends() {
		m.underWay = 0
		m.tally.begin(now)
	}
}

func (m *measurement) isTimed() bool { return m.seconds > 0 && !m.endless && !m.isWarmUp }

// supervise follows each round of steps. It returns errOver, or a failure, to end the measurement.
func (m *measurement) supervise(moved bool) error {
	now := m.now()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.hasBegun {
		m.last = m.lastLook
	}
	if !m.inbound.hasBegun {
		m.inbound.last = m.lastLook
	}
	m.lastLook = now
	if moved {
		m.lastMove, m.hasMoved = now, true
	} else if m.rate > 0 && m.sends() && !m.isEnding && m.started.Load() == m.delivered.Load() { // it is owed nothing
		m.lastMove = now
	}
	if now-m.lastListen < listenEvery {
		return nil
	}
	m.lastListen, m.news = now, m.side.latest()
	if m.lastMove > m.lastBeat+beatEvery && !m.echoes() { // whose peer would measure the beat
		m.lastBeat = now
		m.side.tell(wire.Frame{Kind: wire.Beat})
	}
	m.tellArrivals()
	if m.endless && !m.isWarmUp && m.interval.elapsed >= m.duration() {
		m.endInterval()
	}
	if !m.isEnding && !m.isWarmUp && m.isTimeToEnd(now) {
		m.isEnding, m.endingSince = true, now
	}
	if m.hasFinishedSending() {
		m.tellCount()
	}
	return m.judge(now)
}

// isTimeToEnd is true when -D has run out, at this end or at the only sender, or when an endless test has been stopped.
func (m *measurement) isTimeToEnd(now time.Duration) bool {
	if m.endless {
		return m.stop.Requested() || m.news.askedToStop
	}
	return m.isTimed() && (m.pastEnd(now, 0) || !m.sends() && m.hasBegun && m.news.finished != nil)
}

// pastEnd reports whether -D has run out, or will within some time.
func (m *measurement) pastEnd(now, within time.Duration) bool {
	return m.hasBegun && now-m.origin >= m.duration()-within
}

// hasFinishedSending reports whether all that this end is to post has completed.
func (m *measurement) hasFinishedSending() bool {
	if m.iterations > 0 {
		return m.delivered.Load() == m.goal*uint64(m.qps)
	}
	return m.isEnding && m.lanesEnding == len(m.runners) && m.delivered.Load() == m.lastTotal
}

// tellCount lets a krpingd receiver know when it has all, and the other end of a timed echo that no more comes.
func (m *measurement) tellCount() {
	if (m.sends() && m.usesReceives() && !m.isLatency || m.echoes() && m.isTimed()) && !m.hasToldCount {
		m.hasToldCount = true
		m.side.tell(wire.CountFrame(wire.Finished, m.started.Load()))
	}
}

func (m *measurement) judge(now time.Duration) error {
	quiet := now - m.lastMove
	switch {
	case m.isEnding && m.datagramsStoppedComing(quiet):
		m.noteLost(*m.news.finished - m.received.Load())
		return errno.Errorf(unix.ETIMEDOUT, "no datagram has arrived for %v, though the peer went on sending%s", quiet.Round(lookEvery), m.cureForLoss())
	case m.isEnding && m.isOver(now):
		return errOver
	case m.news.end != nil && (quiet > inTransit || !m.echoes()):
		return m.news.end
	case m.iterations > 0 && m.receives() && m.hasAllThatWillCome(quiet):
		return errOver
	case m.datagrams && m.isLatency && m.hasMoved && quiet > datagramPatience:
		m.noteLost(1)
		return errno.New(unix.ETIMEDOUT, "1 datagram was lost, and a latency test cannot go on without it"+m.cureForLoss())
	case m.Timeout > 0 && quiet > m.Timeout:
		return fmt.Errorf("%w%s", m.ErrTimeout(), m.cureForSilence())
	}
	return nil
}

// slack is how much earlier the timer of perftest's -D may end than this end's.
func (m *measurement) slack() time.Duration { return min(timerSlack, m.duration()/4) }

// datagramsStoppedComing is true of a path that was dead at the end, and not merely lossy.
func (m *measurement) datagramsStoppedComing(quiet time.Duration) bool {
	return m.datagrams && m.receives() && !m.isLatency && m.news.finished != nil && m.received.Load() < *m.news.finished &&
		quiet > inTransit && m.lastMove < m.endingSince-m.slack()
}

// isOver is for a test with no count, whose end has come. It must have been moving until then.
func (m *measurement) isOver(now time.Duration) bool {
	quiet, isFresh := now-m.lastMove, m.hasMoved && m.lastMove > m.endingSince-m.slack()
	switch {
	case m.isLatency && (!m.echoes() || m.peer.isKrpingd()): // which says so if its timer has ended first
		return m.delivered.Load() > 0 && (m.lastMove >= m.endingSince || m.news.finished != nil)
	case m.isLatency: // the peer may have stopped answering already
		return isFresh && m.delivered.Load() > 0
	case m.peer.isKrpingd() || m.hasPassiveEnd():
		return (!m.sends() || m.hasFinishedSending()) && (!m.receives() || m.hasAllThatWillCome(quiet))
	case m.endless: // as perftest will go on
		return m.hasFinishedSending() && m.sends() || m.lastMove > m.endingSince && !m.sends()
	}
	// perftest stops receiving by its own timer, so a Send may never complete.
	return isFresh && (quiet > lookEvery || now > m.endingSince+peerOverrun)
}

// hasAllThatWillCome reports whether the peer has finished sending.
func (m *measurement) hasAllThatWillCome(quiet time.Duration) bool {
	switch {
	case m.isLatency || m.iterations > 0 && m.sends() && !m.hasFinishedSending():
		return false
	case m.news.finished != nil:
		return m.iterations == 0 && m.received.Load() >= *m.news.finished || m.datagrams && quiet > inTransit
	case m.peer.isKrpingd():
		return false
	case m.datagrams:
		return m.news.hasItem && quiet > inTransit || m.hasMoved && quiet > datagramPatience
	}
	return m.news.hasItem && quiet > datagramPatience && m.info.Transport != verbs.IWARP // where a Send completes before it arrives
}

// ended returns the result of a measurement whose work has ended with err.
func (m *measurement) ended(err error) error {
	now := m.now()
	// In write_lat perftest leaves by its own timer, with no word.
	leftOnTime := m.isTimed() && m.echoes() && !m.peer.isKrpingd() && m.pastEnd(now, m.slack()) && m.lastMove > now-2*timerSlack &&
		(errors.Is(m.side.latest().end, errPeerLeft) || errors.Is(err, verbs.ErrPeerDisconnected))
	if err != nil && !errors.Is(err, errOver) && !leftOnTime {
		return err
	}
	m.tellCount()
	return nil
}

func (m *measurement) noteLost(count uint64) {
	m.update(func(p *session.Progress) { p.Lost = new(*cmp.Or(p.Lost, new(uint64)) + count) })
}

func (m *measurement) cureForLoss() string {
	if m.received.Load() == 0 {
		return m.cureForSilence()
	}
	return ": the path drops packets, or this end had no room for them (-r, or --rate_limit at the sender)"
}
