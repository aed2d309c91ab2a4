package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// labels name a probe's series.
type labels struct{ peer, device string }

// A target is where a probe goes. If it has no address, problem says why.
type target struct {
	labels
	deviceName   string
	source, addr netip.Addr
	problem      string
}

const (
	answerLimit = 3 * time.Second
	// longestPause is that between the attempts of a probe that fails, unless its interval is longer.
	longestPause = 5 * time.Second
	// disconnected is the one cause that the doctor lacks: the peer's daemon has ended the connection.
	disconnected doctor.Cause = "disconnected"
)

func causes() []doctor.Cause {
	return []doctor.Cause{doctor.Unreachable, doctor.MTUBlackHole, doctor.NoListener, disconnected, doctor.Corruption, doctor.NoAddress, doctor.PortDown, doctor.Unexplained}
}

// A probe is a connection on which one validated Read follows another, each with a packet of the full size. The peer's CPU
// takes no part on a NIC, so its load is not in the latency.
type probe struct {
	labels
	mesh    *Mesh
	latency prometheus.Histogram
	// cancel and ended are those of its goroutine, and belong to the one that refreshes.
	cancel context.CancelFunc
	ended  chan struct{}

	mu sync.Mutex
	probeState
}

type probeState struct {
	target target
	isUp   bool
	// cause and failure are those of the last attempt, while it is down.
	cause    doctor.Cause
	failure  string
	failures map[doctor.Cause]uint64
	// lastLatency and gbps are 0 until they are measured.
	lastLatency time.Duration
	gbps        float64
	// retransmits are those that an answer has followed: the rest are a failure's.
	retransmits uint64
}

func newProbe(m *Mesh, l labels) *probe {
	return &probe{labels: l, mesh: m, latency: newLatency(l), probeState: probeState{failures: make(map[doctor.Cause]uint64)}}
}

func (p *probe) snapshot() probeState {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.probeState
	s.failures = maps.Clone(s.failures)
	return s
}

// aim starts the probe, or starts it anew if its target has changed.
func (p *probe) aim(ctx context.Context, t target) {
	if p.cancel != nil && t == p.target {
		return
	}
	p.stop()
	p.mu.Lock()
	p.target = t
	p.mu.Unlock()
	earlier, ended := p.ended, make(chan struct{})
	ctx, p.cancel = context.WithCancel(ctx)
	p.ended = ended
	p.mesh.workers.Go(func() {
		defer close(ended)
		if earlier != nil {
			<-earlier
		}
		p.run(ctx, t)
	})
}

func (p *probe) stop() {
	if p.cancel != nil {
		p.cancel()
	}
}

// jittered is from a half to one and a half times d, so that nodes that start together do not stay together.
func jittered(d time.Duration) time.Duration { return d/2 + rand.N(d) }

func (p *probe) run(ctx context.Context, t target) {
	const firstPause = 500 * time.Millisecond
	for pause := firstPause; timeout.Sleep(ctx, jittered(pause)) == nil; {
		var cause doctor.Cause
		err := errno.Catch(func() (err error) {
			cause, err = p.attempt(ctx, t)
			return err
		})
		if ctx.Err() != nil {
			return
		}
		pause = min(2*pause, max(longestPause, p.mesh.options.Interval))
		if wasUp := p.fail(cmp.Or(cause, doctor.Unexplained), err); wasUp {
			pause = firstPause
		}
	}
}

func (p *probe) parse(t target, options string) (*krping.Test, error) {
	if t.source.IsValid() {
		options += ",src=" + t.source.String()
	}
	return krping.Parse(fmt.Sprintf("client,addr=%v,port=%d,wait=0,timeout=%g,mem_mode=mr,%s", t.addr, p.mesh.options.Port, answerLimit.Seconds(), options))
}

// attempt returns when the connection has failed, or ctx has ended.
func (p *probe) attempt(ctx context.Context, t target) (doctor.Cause, error) {
	if t.problem != "" {
		return doctor.NoAddress, errors.New(t.problem)
	}
	device, err := p.mesh.host.Devices.Named(t.deviceName)
	if err != nil {
		return doctor.PortDown, err
	}
	size := 4096
	if device.Info().Transport == verbs.IWARP { // whose packets are as large as the interface's
		size = 9216
	}
	test, err := p.parse(t, fmt.Sprintf("rlat,validate,txdepth=2,size=%d,interval=%g", size, p.mesh.options.Interval.Seconds()))
	if err != nil {
		return doctor.Unexplained, err
	}
	env := doctor.QuietEnv(device)
	var counted uint64
	env.Timed = func(took time.Duration) {
		sentAgain := cmp.Or(test.Status().Transport, new(verbs.PacketCounters)).Retransmitted
		p.pass(took, sentAgain-counted)
		counted = sentAgain
	}
	err = cmp.Or(test.Run(ctx, env), errPeerStopped)
	cause := causeOf(err)
	if s := test.Status(); cause == doctor.Unreachable && s.Connected && s.Iterations == 0 {
		if small, bad := p.parse(t, "rlat,size=8,count=1"); bad == nil && small.Run(ctx, doctor.QuietEnv(device)) == nil {
			return doctor.MTUBlackHole, fmt.Errorf("a Read of 8 bytes is answered, and one of %d is not", size)
		}
	}
	return cause, err
}

var errPeerStopped = errno.New(unix.ECONNRESET, "the peer's server has ended")

func causeOf(err error) doctor.Cause {
	switch code := errno.Of(err); {
	case doctor.IsCorruption(err):
		return doctor.Corruption
	case code == unix.ETIMEDOUT || code == unix.EHOSTUNREACH || code == unix.ENETUNREACH:
		return doctor.Unreachable
	case code == unix.ECONNREFUSED:
		return doctor.NoListener
	case code == unix.ECONNRESET || code == unix.ECANCELED || errors.Is(err, harness.ErrAnswered):
		return disconnected
	case code == unix.ENODEV || code == unix.ENETDOWN:
		return doctor.PortDown
	}
	return doctor.Unexplained
}

func (p *probe) pass(took time.Duration, retransmits uint64) {
	p.latency.Observe(took.Seconds())
	p.mu.Lock()
	hadFailed := p.cause != ""
	p.retransmits += retransmits
	p.isUp, p.cause, p.failure, p.lastLatency = true, "", "", took
	p.mu.Unlock()
	if hadFailed {
		p.mesh.say(zerolog.InfoLevel, "%s answers on %s", p.peer, p.device)
	}
}

// fail logs only a change, since a dead peer fails every few seconds.
func (p *probe) fail(cause doctor.Cause, err error) (wasUp bool) {
	p.mu.Lock()
	wasUp, isNews := p.isUp, cause != p.cause
	p.isUp, p.cause, p.failure, p.lastLatency, p.gbps = false, cause, err.Error(), 0, 0
	p.failures[cause]++
	p.mu.Unlock()
	if isNews {
		p.mesh.say(zerolog.WarnLevel, "%s is down on %s, %s: %v", p.peer, p.device, cause, err)
	}
	return wasUp
}
