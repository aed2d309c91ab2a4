package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// pingSize fits the buffer of any server. burstSize is several packets on any link.
const pingSize, burstSize = 64, 16 << 10

// A pingResult is how one connection fared.
type pingResult struct {
	size        int
	port        uint16
	isConnected bool
	pings       uint64
	took        time.Duration
	err         error
}

func (p pingResult) passed() bool { return p.err == nil }

func (p pingResult) isSilent() bool {
	return errors.Is(p.err, unix.ETIMEDOUT) || errors.Is(p.err, unix.EHOSTUNREACH)
}

func (p pingResult) isRefused() bool {
	_, isRejected := errors.AsType[*verbs.RejectError](p.err)
	return !isRejected && errors.Is(p.err, unix.ECONNREFUSED)
}

// IsCorruption reports whether a test has failed because its data arrived changed.
func IsCorruption(err error) bool {
	return errors.Is(err, unix.EBADMSG) || errors.Is(err, unix.EPROTO) && strings.Contains(err.Error(), "bad CRC")
}

type pingRound []pingResult

func (r pingRound) count(is func(pingResult) bool) (n int) {
	for _, p := range r {
		if is(p) {
			n++
		}
	}
	return n
}

func (r pingRound) allPassed() bool { return r.count(pingResult.passed) == len(r) }

// QuietEnv runs a test on a device, and logs nothing.
func QuietEnv(device verbs.Device) krping.Env {
	return krping.Env{Device: func(string, netip.Addr) (verbs.Device, error) { return device, nil }, Log: func(string) {}}
}

// A pinger runs validated pings against one server.
type pinger struct {
	device       verbs.Device
	source, addr netip.Addr
	port         uint16
	// pace is how long a first ping has taken, if that is known.
	pace time.Duration
}

// turn is how long a ping has the server to itself.
func (p pinger) turn() time.Duration {
	return min(max(3*p.pace, 40*time.Millisecond), 500*time.Millisecond)
}

// A ping is a test that is yet to run.
type ping struct {
	size    int
	port    uint16
	options string
}

func (p pinger) ping(size int, patience time.Duration, length string) ping {
	options := fmt.Sprintf("client,addr=%v,port=%d,src=%v,size=%d,timeout=%g,wait=0,validate,mem_mode=mr,txdepth=16,%s", p.addr, p.port, p.source, size, patience.Seconds(), length)
	if p.device.Info().Features.Has(verbs.MPACRC) {
		options += ",crc"
	}
	return ping{size: size, port: p.port, options: options}
}

// A batch is pings under way.
type batch struct {
	tests   []*krping.Test
	results pingRound
	running sync.WaitGroup
}

// start lets each ping end, or if it is endless connect, before the next begins, unless it is slow to. rping's
// server mixes up requests that come together.
func (p pinger) start(ctx context.Context, pings []ping, areEndless bool) *batch {
	b := &batch{results: make(pingRound, len(pings))}
	for i, one := range pings {
		result := &b.results[i]
		result.size, result.port = one.size, one.port
		test, err := krping.Parse(one.options)
		if err != nil {
			result.err = err
			continue
		}
		hasTurn, pass := context.WithTimeout(ctx, p.turn())
		env := QuietEnv(p.device)
		b.tests = append(b.tests, test)
		if areEndless {
			env.Ready = pass
		}
		b.running.Go(func() {
			defer pass()
			start := time.Now()
			result.err = test.Run(ctx, env)
			result.took = time.Since(start)
			result.isConnected, result.pings = test.Status().Connected, test.Status().Iterations
		})
		<-hasTurn.Done()
	}
	return b
}

// run returns nothing of a round that was cut short.
func (p pinger) run(ctx context.Context, pings ...ping) (pingRound, error) {
	b := p.start(ctx, pings, false)
	b.running.Wait()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return b.results, nil
}

// tryFlows makes many connections, and again with more patience if any fails.
func (p pinger) tryFlows(ctx context.Context, flows int, o *observations) error {
	atOnce := min(max(int(2*time.Second/p.turn()), 8), flows)
	for _, patience := range []time.Duration{1500 * time.Millisecond, 3500 * time.Millisecond} {
		round, err := sampleFlows(flows, atOnce, func(n int) (pingRound, error) {
			return p.run(ctx, slices.Repeat([]ping{p.ping(pingSize, patience, "count=2")}, n)...)
		})
		if err != nil {
			return err
		}
		o.flows = append(o.flows, round)
		if round.allPassed() {
			break
		}
	}
	return nil
}

// sampleFlows goes on while all pass and there is time. Eight alone would miss one bad path in three on one run in 26.
func sampleFlows(flows, atOnce int, run func(n int) (pingRound, error)) (round pingRound, err error) {
	for start := time.Now(); len(round) < flows && round.allPassed() && time.Since(start) < 3*time.Second; {
		more, err := run(min(atOnce, flows-len(round)))
		if err != nil {
			return nil, err
		}
		round = append(round, more...)
	}
	return round, nil
}

// trySizes runs a burst of large pings and, if that falls silent, every size beside it again.
func (p pinger) trySizes(ctx context.Context, o *observations) error {
	const length = "count=200,duration=0.2"
	round, err := p.run(ctx, p.ping(burstSize, 1500*time.Millisecond, length))
	o.sizes = round
	if err != nil || round.allPassed() {
		return err
	}
	again := slices.Repeat([]ping{p.ping(burstSize, 3*time.Second, length)}, 2)
	if round[0].isSilent() {
		for _, size := range append(slices.Clone(rdmaSizes), 8192) {
			again = append(again, slices.Repeat([]ping{p.ping(size, 3*time.Second, "count=2")}, 2)...)
		}
	}
	round, err = p.run(ctx, again...)
	o.sizes = append(o.sizes, round...)
	return err
}

// A streamResult is what connections have done together.
type streamResult struct {
	pings uint64
	// packets is nil if the device counts none.
	packets *verbs.PacketCounters
}

// stream keeps endless pings busy until they have done enough or the time is up, and calls look while they are still open.
func (p pinger) stream(ctx context.Context, pings []ping, isEnough func(streamResult) bool, limit time.Duration, look func() error) (r streamResult, err error) {
	life, stop := context.WithCancel(ctx)
	b := p.start(life, pings, true)
	defer b.running.Wait()
	defer stop()
	for start := time.Now(); !isEnough(r) && time.Since(start) < limit; {
		if err := timeout.Sleep(ctx, 20*time.Millisecond); err != nil {
			return r, err
		}
		var all stats.Packets
		r.pings = 0
		for _, test := range b.tests {
			status := test.Status()
			r.pings += status.Iterations
			all.Add(status.Transport)
		}
		r.packets = all.Total()
	}
	return r, look()
}
