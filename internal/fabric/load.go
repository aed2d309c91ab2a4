package fabric

// The loads run in rounds, on all rails at once. A round starts the streams of one pattern, waits until they all carry
// data, and then reads every host twice. All senders run between those two readings. Each receiver divides its own
// count by its own time, so the clocks of the hosts need not agree.

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
)

const (
	// A pattern gets about roundsPerPattern rounds, unless those would be shorter or longer than these limits.
	roundsPerPattern, shortestRound, longestRound = 10, time.Second, 10 * time.Second
	// usualTime is how long each pattern runs if the user gives no duration.
	usualTime = 3 * shortestRound
	// The streams have connectLimit to carry their first data, and then warmUp to reach their rates.
	connectLimit, warmUp = 5 * time.Second, 200 * time.Millisecond
	// The hosts are read at pollPause. They are read at quickPollPause while something is awaited.
	pollPause, quickPollPause = time.Second, 50 * time.Millisecond
	// mostOverrun is how much later than its duration a run may end, because of the pauses between its rounds.
	mostOverrun = 10 * time.Second
	// mostConfirmations bounds the extra rounds of each pattern that settle a suspect at the end.
	mostConfirmations = 40
)

// A loadTest is the loads of one run.
type loadTest struct {
	*run
	loaded []*loadedRail
	agents []*loadedHost
	// began is zero except during the planned rounds.
	began time.Time
	// duration is the time for all patterns together.
	duration time.Duration
	// earlierFindings is how many findings the run had before the loads.
	earlierFindings int
}

// testUnderLoad runs the user's patterns on every endpoint that answers.
func (r *run) testUnderLoad(ctx context.Context) {
	if r.Loads == nil || ctx.Err() != nil {
		return
	}
	t := r.newLoadTest()
	t.startWatches(ctx)
	t.runRounds(ctx)
	t.settleSuspects(ctx)
	// An outage that began in the last moment must have the time to show itself.
	t.pollWhile(ctx, shortestOutage, func() bool { return slices.ContainsFunc(t.loaded, (*loadedRail).hasFreshSilence) })
	for _, l := range t.loaded {
		l.conclude(ctx.Err() != nil)
	}
}

// settleSuspects runs further rounds for the gauges that fell short in the last rounds. It gives up if those rounds tell nothing.
func (t *loadTest) settleSuspects(ctx context.Context) {
	const mostInVain = 3
	t.began = time.Time{}
	for _, l := range t.loaded {
		l.ended = time.Now()
	}
	evidence := func() (count int) {
		for _, l := range t.loaded {
			count += l.evidence()
		}
		return count
	}
	for turn, inVain := 0, 0; turn < mostConfirmations && inVain < mostInVain; turn++ {
		before := evidence()
		for _, pattern := range t.Loads {
			if slices.ContainsFunc(t.loaded, func(l *loadedRail) bool { return l.hasSuspect(pattern) }) {
				t.Progress("retesting the suspects under load", 0, 0)
				t.runRound(ctx, pattern, shortestRound)
			}
		}
		inVain++
		if evidence() != before {
			inVain = 0
		}
	}
}

func (r *run) newLoadTest() *loadTest {
	t := &loadTest{run: r, duration: r.Duration, earlierFindings: len(r.findings)}
	if t.duration == 0 {
		t.duration = usualTime * time.Duration(len(r.Loads))
	}
	t.duration = max(t.duration-r.loadedFor, time.Second)
	if r.lastHeard == nil {
		r.lastHeard = make(map[string]time.Time)
	}
	hosts := make(map[*node]*loadedHost)
	for _, rail := range r.testableRails() {
		l := r.newLoadedRail(rail)
		t.loaded, rail.load = append(t.loaded, l), l
		for _, p := range l.ports {
			if hosts[p.host] == nil {
				hosts[p.host] = &loadedHost{node: p.host}
				t.agents = append(t.agents, hosts[p.host])
			}
			p.owner, hosts[p.host].ports = hosts[p.host], append(hosts[p.host].ports, p)
		}
	}
	return t
}

// runRounds gives each pattern at least one round, however short the duration is.
func (t *loadTest) runRounds(ctx context.Context) {
	each := t.duration / time.Duration(len(t.Loads))
	length := min(max(each/roundsPerPattern, shortestRound), longestRound)
	t.began = time.Now()
	end := t.began.Add(t.duration + min(t.duration, mostOverrun))
	for round := 0; round < len(t.Loads) || time.Duration(round)*length < t.duration && time.Now().Before(end); round++ {
		if ctx.Err() != nil || !slices.ContainsFunc(t.loaded, (*loadedRail).hasTwoAgents) {
			return
		}
		t.runRound(ctx, t.Loads[round%len(t.Loads)], length)
	}
}

func (t *loadTest) runRound(ctx context.Context, pattern report.Pattern, length time.Duration) {
	if ctx.Err() != nil {
		return
	}
	for _, l := range t.loaded {
		if l.needsNewWatches() {
			t.startWatches(ctx)
		}
	}
	for _, l := range t.loaded {
		l.plan(ctx, pattern)
	}
	t.startStreams(ctx)
	t.pollWhile(ctx, connectLimit, t.isConnecting)
	_ = timeout.Sleep(ctx, warmUp) // The poll notices if the run has ended.
	t.poll(ctx, true)
	began := time.Now()
	t.forgetLatencies()
	for _, h := range t.agents {
		h.first = h.last
	}
	for left := length; left > 0 && timeout.Sleep(ctx, min(left, pollPause)) == nil; left = length - time.Since(began) {
		t.poll(ctx, left <= pollPause || time.Since(began) >= length)
	}
	for _, h := range t.agents {
		h.measure()
	}
	for _, l := range t.loaded {
		l.endRound(pattern, began, ctx.Err() == nil)
	}
	t.startStreams(ctx) // No rail has a stream now, so this stops them.
}

// pollWhile reads the hosts often, for as long as a condition holds and for at most limit.
func (t *loadTest) pollWhile(ctx context.Context, limit time.Duration, holds func() bool) {
	for start := time.Now(); timeout.Sleep(ctx, quickPollPause) == nil; {
		t.poll(ctx, false)
		if !holds() || time.Since(start) >= limit {
			return
		}
	}
}

// isConnecting reports whether some stream has neither carried data nor failed.
func (t *loadTest) isConnecting() bool {
	return slices.ContainsFunc(t.agents, func(h *loadedHost) bool {
		return h.lost == nil && slices.ContainsFunc(h.last.Streams, func(s agent.StreamReading) bool { return s.Bytes == 0 && s.Failure == nil })
	})
}

// startWatches returns once each watch has had answers with no load, or has been silent for long.
func (t *loadTest) startWatches(ctx context.Context) {
	t.Progress("starting the loads", 0, 0)
	for _, h := range t.agents {
		h.watches = nil
	}
	for _, l := range t.loaded {
		l.planWatches()
	}
	t.ask(ctx, func(h *loadedHost) error { return t.cluster.SetWatches(ctx, h.name, h.watchSpecs()) })
	t.pollWhile(ctx, connectLimit, func() bool {
		return slices.ContainsFunc(t.loaded, func(l *loadedRail) bool { return slices.ContainsFunc(l.watches, (*watch).isStarting) })
	})
	t.forgetLatencies() // The first answers were delayed by the handshakes.
	_ = timeout.Sleep(ctx, idleTime)
	t.poll(ctx, false)
	for _, h := range t.agents {
		for _, w := range h.watches {
			w.idle = w.latency.value()
		}
	}
}

func (t *loadTest) forgetLatencies() {
	for _, h := range t.agents {
		for _, w := range h.watches {
			w.latency = mean{}
		}
	}
}

func (t *loadTest) showProgress() {
	if t.began.IsZero() {
		return
	}
	step, found := "seconds under load", len(t.findings)-t.earlierFindings
	for _, l := range t.loaded {
		found += len(l.outages)
	}
	if found > 0 {
		step = fmt.Sprintf("%s so far; %s", finding.Count(found, "finding"), step)
	}
	t.Progress(step, int(min(time.Since(t.began), t.duration).Seconds()), max(int(t.duration.Seconds()), 1))
}
