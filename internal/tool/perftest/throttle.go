package perftest

// What holds a sender back: the window that keeps its backlog short, --rate_limit, the credits of send_bw on iWARP,
// and the window of a software device that receives datagrams.

import (
	"encoding/binary"
	"math"
	"time"

	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// leastCreditDepth has a third, after which a credit is due.
	leastCreditDepth = 3
	creditLen        = 4
	// forgiveAfter is how long a full window of datagrams waits before it counts as lost.
	forgiveAfter = 200 * time.Millisecond
)

// throttle is guarded by the measurement's lock.
type throttle struct {
	pacedFrom time.Duration
	// told is the datagrams that the peer knows to have come, and forgiven those of this end's that it has given up.
	told, forgiven uint64
}

// On iWARP a Send that finds no receive ends the connection. So the receiver writes its count of messages into the
// sender's memory, in its own byte order, and the sender keeps fewer than -r ahead of that.
type credits struct {
	inbox, outbox verbs.SGE
	had, given    uint64
	inFlight      bool
}

func (a *args) usesCredits(info verbs.DeviceInfo) bool {
	return a.verb == sendVerb && !a.isLatency && info.Transport == verbs.IWARP
}

// openCredits has the keys name the word for them.
func (t *test) openCredits() error {
	if !t.usesCredits(t.info) {
		return nil
	}
	words, remote, err := registerNew(&t.scope, t.device, t.pd, 2*creditLen*t.qps, verbs.LocalWrite|verbs.RemoteWrite)
	for i := 0; i < t.qps && err == nil; i++ {
		l, at := t.lanes[i], 2*creditLen*i
		l.credits.inbox, l.credits.outbox = part(words, at, creditLen), part(words, at+creditLen, creditLen)
		l.own.Addr, l.own.RKey = remote.Add(at).Addr, uint32(remote.Key)
	}
	return err
}

// reset and latest are hidden from the race detector, since the device writes the word at any time, as a NIC would.
//
//go:norace
func (c *credits) reset() {
	c.had, c.given = 0, 0
	for i := range c.inbox.Bytes {
		c.inbox.Bytes[i] = 0
	}
}

// latest ignores a count above what has been sent, which perftest may have left from the last size.
//
//go:norace
func (c *credits) latest(sent uint64) uint64 {
	word := c.inbox.Bytes
	ahead := uint64(binary.NativeEndian.Uint32([]byte{word[0], word[1], word[2], word[3]}) - uint32(c.had))
	if c.had+ahead <= sent {
		c.had += ahead
	}
	return c.had
}

// giveCredit gives none that the sender can finish without, since that might come in its next size.
func (m *measurement) giveCredit(r *runner) error {
	c, depth := &r.credits, uint64(m.rxDepth)
	due := c.given + depth/3
	if c.given == 0 { // perftest -e sleeps for ever if it runs out, as at once it may
		due = 1
	}
	if c.outbox.Bytes == nil || c.inFlight || r.seen.Received < due || c.given+depth > m.goal {
		return nil
	}
	c.given, c.inFlight = r.seen.Received, true
	binary.NativeEndian.PutUint32(c.outbox.Bytes, uint32(c.given))
	_, err := r.qp.PostSend([]verbs.SendRequest{{Op: verbs.OpWrite, Local: []verbs.SGE{c.outbox}, Remote: r.remote()}})
	return err
}

// datagramWindow is what half of a stock socket buffer holds, on a device that receives with one.
func (t *test) datagramWindow() int {
	const room, overhead = 212992, 1024
	if !t.datagrams || t.isLatency || !t.isSoftware() {
		return 0
	}
	return min(room/(overhead+2*t.size), t.rxDepth)
}

func (m *measurement) tellArrivals() {
	if window, received := uint64(m.datagramWindow()), m.received.Load(); window > 0 && received > m.told+window/4 {
		m.told = received
		m.side.tell(wire.CountFrame(wire.Arrived, received))
	}
}

func (m *measurement) peersWindow() uint64 {
	if !m.peer.isKrpingd() {
		return 0
	}
	return uint64(m.peer.extras.DatagramWindow)
}

func (m *measurement) isThrottled() bool {
	return m.rate > 0 || m.usesCredits(m.info) || m.peersWindow() > 0
}

// limitOf returns how many repetitions a lane's loop may have started by now.
func (m *measurement) limitOf(r *runner) uint64 {
	if r.share == nil {
		return r.goal
	}
	started := (r.seen.Started + m.perMessage - 1) / m.perMessage
	allowed := min(r.share.Limit(started, r.delivered), r.goal/m.perMessage)
	if m.iterations > 0 && !m.isThrottled() {
		return allowed * m.perMessage
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isEnding {
		allowed = m.lastGoalOf(r, started)
	}
	if m.rate > 0 && !m.isEnding {
		allowed = min(allowed, m.paced())
	}
	if m.usesCredits(m.info) {
		depth := uint64(m.rxDepth)
		if m.peer.isKrpingd() {
			depth = uint64(max(m.peer.extras.RxDepth, leastCreditDepth))
		}
		allowed = min(allowed, r.credits.latest(started)+depth-1)
	}
	if window := m.peersWindow(); window > 0 {
		ahead := m.started.Load() - min(m.news.arrived+m.forgiven, m.started.Load())
		if ahead >= window && m.now()-m.lastMove > forgiveAfter {
			m.forgiven, ahead = m.forgiven+ahead, 0
		}
		allowed = min(allowed, started+window-min(ahead, window))
	}
	return max(allowed*m.perMessage, r.seen.Started)
}

// lastGoalOf returns how many messages a lane sends in all, once the measurement is ending. A lane posts one more message if its
// last request would give no completion. In an endless test the first lane always does, so that an answer follows the stop.
func (m *measurement) lastGoalOf(r *runner, started uint64) uint64 {
	if !r.hasLastGoal {
		last := started + uint64(one(!r.isCovered || m.endless && m.lanesEnding == 0))
		r.goal, r.hasLastGoal = last*m.perMessage, true
		m.lanesEnding, m.lastTotal = m.lanesEnding+1, m.lastTotal+last
	}
	return r.goal / m.perMessage
}

// paced is how many messages --rate_limit allows each lane by now.
func (m *measurement) paced() uint64 {
	perSecond := m.rate * map[string]float64{"g": 1e9 / 8 / float64(m.size), "M": (1 << 20) / float64(m.size), "p": 1}[m.rateUnit]
	bursts := math.Floor((m.now() - m.pacedFrom).Seconds() * perSecond / float64(m.qps*m.burst))
	return uint64(min((bursts+1)*float64(m.burst), 1<<62))
}
