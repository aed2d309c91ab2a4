package perftest

// The timed part. Each lane has a loop, and one goroutine runs them in turn, as perftest does. With -e each has its
// own, since a goroutine can sleep on only one CQ.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// maxPeakIterations is the most for which perftest looks for a peak.
	maxPeakIterations = 20000
	endlessGoal       = math.MaxInt64
)

// errOver ends a measurement that has not come to a count.
var errOver = errors.New("the measurement is over")

// A measurement is the run of one size.
type measurement struct {
	*test
	size int
	// goal is how many messages each lane is to send, and to receive.
	goal uint64
	// perMessage is how many of a loop's repetitions one message takes.
	perMessage uint64
	isWarmUp   bool
	runners    []*runner
	scope      harness.Scope
	epoch      time.Time

	// These count messages, of all lanes. A message is delivered once it is known to have reached the peer.
	// A datagram counts as delivered when it has been sent, and receipts.go corrects the figures for that.
	started, delivered, received, receivedBytes atomic.Uint64

	mu sync.Mutex
	// tally has this end's own messages or, if it sends none, the peer's. inbound has the peer's in a test with -b.
	tally
	inbound tally
	supervision
}

// A runner is a lane in a measurement.
type runner struct {
	*lane
	loop loop.Loop
	// seen is the loop's progress as far as it has been counted, and goal is in its repetitions.
	seen        loop.Progress
	goal        uint64
	hasLastGoal bool
	marks       []loop.Mark
	// share is nil unless the lane sends a stream.
	share *loop.Share
	// delivered counts messages, and checkedAt is when the QP was last asked about them.
	delivered uint64
	checkedAt time.Duration
	// isCovered says that the last request that was posted will give a completion.
	isCovered bool
}

func (t *test) newMeasurement(size int) *measurement {
	return &measurement{test: t, size: size, goal: uint64(cmp.Or(t.iterations, endlessGoal)), perMessage: 1 + uint64(one(t.readsBack()))}
}

func (t *test) warmUp(size int) (err error) {
	m := t.newMeasurement(size)
	m.goal, m.isWarmUp = uint64(t.txDepth), true
	defer m.scope.Close(&err)
	if err := m.open(); err != nil {
		return err
	}
	return m.run()
}

func (t *test) measure(size int) (own row, err error) {
	m := t.newMeasurement(size)
	defer m.scope.Close(&err)
	if err := m.open(); err != nil {
		return own, err
	}
	t.meter.ForgetTimes()
	if t.usesReceives() || t.duplex {
		t.side.forgetCounts()
		if err := t.barrier(); err != nil {
			return own, err
		}
	}
	cpu := startCPUMeter()
	err = m.run()
	t.meter.AddTimes(m.samples) // only now, since the peer's samples would show the time that it takes
	if err != nil {
		arrived := max(m.delivered.Load(), m.received.Load())
		if arrived > 0 { // They may all have been in the margin of -D.
			t.meter.NoteUncounted()
		}
		return own, fmt.Errorf("after %d messages of %d bytes: %w", arrived, size, err)
	}
	used := cpu.percent()
	own, err = m.row()
	own.cpu = used
	return own, err
}

func (m *measurement) now() time.Duration { return time.Since(m.epoch) }

// shares reports whether the loops leave all waiting to their goroutine.
func (m *measurement) shares() bool {
	return !m.isLatency && (!m.events || m.duplex && (m.isThrottled() || m.receives() && m.qps > 1))
}

func (m *measurement) seeksPeak() bool {
	return !m.isLatency && !m.noPeak && m.sends() && m.goal <= maxPeakIterations
}

// completesEarly reports whether a message may complete while it is still in this host's TCP socket.
func (m *measurement) completesEarly() bool {
	return m.info.Transport == verbs.IWARP && !m.isLatency && !m.hasResponses() && !m.readsBack()
}

// marksArrivals reports whether the peak can be found from the times of the completions.
// Where a completion does not show that the message has arrived, the peak is the average.
// That includes a Write on iWARP that is read back, because the marks count the Write's own completion too.
func (m *measurement) marksArrivals() bool {
	return m.seeksPeak() && (m.info.Transport != verbs.IWARP || m.hasResponses()) && !m.datagrams
}

// open builds the requests, and posts the first receives.
func (m *measurement) open() error {
	m.epoch = time.Now()
	if m.isLatency && m.iterations > 0 {
		giveBack, err := m.Guard.TakeMemory(m.iterations * 8)
		if err != nil {
			return harness.During("keeping the samples of -n", err)
		}
		m.samples = make([]time.Duration, 0, m.iterations)
		m.scope.Add(func() error {
			giveBack()
			return nil
		})
	}
	window := loop.NewWindow(m.localPort.Gbps)
	for _, l := range m.lanes {
		r := &runner{lane: l, isCovered: true}
		if m.sends() && !m.isLatency {
			r.share = window.Join(m.size)
		}
		if m.sends() {
			r.goal = min(m.goal, endlessGoal/m.perMessage) * m.perMessage
		}
		l.credits.reset()
		var err error
		if r.loop, err = loop.New(l.qp, m.loopConfig(l)); err != nil {
			return err
		}
		m.runners, l.hasReceives = append(m.runners, r), true
		m.scope.Add(func() error {
			r.loop.Close()
			l.consumed, l.atomics = l.consumed+r.seen.Received, l.atomics+r.seen.Done
			return nil
		})
	}
	return nil
}

func (m *measurement) loopConfig(l *lane) loop.Config {
	c := loop.Config{CQ: l.cq, SRQ: m.srq, Spin: !m.events, Sleep: m.events, Shares: m.shares()}
	if m.sends() {
		c.Requests = m.requests(l)
	}
	if m.receives() {
		next := int(l.consumed % uint64(len(l.inboxes)))
		c.Receives = slices.Concat(l.inboxes[next:], l.inboxes[:next])
		if !l.hasReceives {
			c.FirstReceives = m.receivesPerLane()
		}
	}
	switch {
	case !m.isLatency:
		c.Depth, c.SignalEvery, c.PostList = m.txDepth, m.signalEvery(m.size), m.postList
		if m.isSoftware() && !m.given["-l"] { // where each post is a system call
			c.PostList = loop.AnyLength
		}
	case m.echoes() && m.usesReceives():
		c.Echo = &loop.Echo{Responds: m.isClient() == (m.verb == writeVerb)} // the server writes first, and the client sends first
	case m.echoes():
		c.Echo = &loop.Echo{Responds: m.isClient(), Watched: &l.target.Bytes[m.size-1]}
	}
	if m.marksArrivals() {
		c.Epoch = m.epoch
	}
	if m.validates || m.faults != nil {
		m.addChecks(l, &c)
	}
	return c
}

func (m *measurement) requests(l *lane) (requests []verbs.SendRequest) {
	count, stride := m.slots(m.size)
	for slot := range count {
		r := verbs.SendRequest{Op: m.opcode(), Local: []verbs.SGE{part(l.source, slot*stride, m.size)}, Remote: l.remote().Add(slot * stride)}
		r.CompareAdd = uint64(one(r.Op == verbs.OpFetchAdd))
		requests = append(requests, r)
	}
	return requests
}

func (m *measurement) run() error {
	m.begin(m.now())
	if !m.events || len(m.runners) == 1 {
		return m.ended(m.work(m.stop, m.runners))
	}
	ctx, cancel := context.WithCancelCause(m.stop)
	defer cancel(nil)
	var working sync.WaitGroup
	for i := range m.runners {
		working.Go(func() {
			defer m.pinWorker()()
			if err := errno.Catch(func() error { return m.work(ctx, m.runners[i:i+1]) }); err != nil {
				cancel(err)
			}
		})
	}
	working.Wait()
	return m.ended(context.Cause(ctx))
}

// work runs some lanes until they have done their count, or the measurement ends.
func (m *measurement) work(ctx context.Context, runners []*runner) error {
	var yielder loop.Yielder
	for {
		turn, cancel := context.WithTimeout(ctx, lookEvery) // which bounds a loop's waits
		finished, err := m.workUntil(turn, runners, &yielder)
		cancel()
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if finished || err != nil {
			return err
		}
	}
}

func (m *measurement) workUntil(turn context.Context, runners []*runner, yielder *loop.Yielder) (finished bool, err error) {
	for turn.Err() == nil {
		finished, moved := true, false
		for _, r := range runners {
			if m.hasDelivered(r) && (!m.receives() || r.seen.Received >= m.goal) {
				continue
			}
			stepped, err := m.step(turn, r)
			if err != nil && (turn.Err() == nil || !errors.Is(err, context.Cause(turn))) {
				return false, err
			}
			finished, moved = false, moved || stepped
		}
		if finished {
			return true, nil
		}
		if err := m.supervise(moved); err != nil {
			return false, err
		}
		switch {
		case moved:
			yielder.Reset()
		case m.events:
			time.Sleep(100 * time.Microsecond) // it waits for leave to send, which no event announces
		default:
			yielder.Idle()
		}
	}
	return false, nil
}
