package probe

import (
	"context"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func newProber() *Prober { return New(devices.NewSet("", 0), guard.New(math.MaxInt64, 100), false) }

// serve returns the path to a new server. change may be nil.
func serve(t *testing.T, p *Prober, device string, change func(*ServerSpec)) (Path, *Server) {
	spec := ServerSpec{Device: device, Addr: netip.AddrPortFrom(testenv.NeedRoCEAddr(t), 0), MaxClients: 8, MaxSize: 64 << 10}
	if change != nil {
		change(&spec)
	}
	s, err := p.Serve(t.Context(), spec)
	testenv.Must(t, err)
	t.Cleanup(s.Close)
	return Path{Device: device, To: s.Contact.Addr}, s
}

func pings(count int) Traffic {
	return Traffic{Kind: krping.Ping, Size: 64, Count: count, Validate: true, Timeout: testenv.Patience}
}

func mustPass(t *testing.T, r Result) Result {
	t.Helper()
	if !r.Passed() {
		t.Fatalf("the probe failed: %v", r.Failure)
	}
	return r
}

func TestAResultSaysWhatWasMeasuredAndWhichFlowWasUsed(t *testing.T) {
	for _, device := range []string{"iwarp0", "roce0"} {
		p := newProber()
		path, _ := serve(t, p, device, func(s *ServerSpec) { s.MaxQPs = 2 })
		r := mustPass(t, p.Run(t.Context(), Spec{Path: path, Traffic: pings(5)}))
		testenv.Equal(t, "the pings", r.Iterations, 5)
		testenv.Equal(t, "having a latency and no bandwidth", r.IsConnected && r.Latency > 0 && r.Gbps == 0, true)
		testenv.Equal(t, "having packets", r.Packets != nil, device == "roce0")
		testenv.Equal(t, "claiming a flow or a class", r.UsedSourcePort || r.UsedTOS, false)

		path.Class = host.Class{Kind: host.TOS, Value: 26 << 2}
		stream := Traffic{Kind: krping.Bandwidth, Size: 4096, QPs: 2, Duration: time.Millisecond, Timeout: testenv.Patience}
		start := time.Now().Add(20 * time.Millisecond)
		testenv.Eventually(t, "a source port that is free", func() bool {
			path.SourcePort = max(path.SourcePort, 64000) + 2
			r = mustPass(t, p.Run(t.Context(), Spec{Path: path, Traffic: stream, StartAt: start}))
			return r.UsedSourcePort
		})
		testenv.Equal(t, "having a class and a bandwidth", r.UsedTOS && r.Gbps > 0, true)
		testenv.Equal(t, "having waited for the start", time.Now().After(start), true)
	}
}

func TestEachFailureHasItsCause(t *testing.T) {
	p := newProber()
	path, server := serve(t, p, "iwarp0", nil)
	for kind, want := range map[fault.Kind]finding.Cause{
		fault.Corrupt: finding.Corruption, fault.Disconnect: finding.Disconnected, fault.Stall: finding.Unreachable,
		fault.Reject: finding.NoListener, fault.NoDevice: finding.PortDown, fault.NoRegister: finding.Unexplained,
	} {
		config := p.config(Spec{Path: path, Traffic: pings(2)})
		config.Fault.Kind = kind
		if kind == fault.Stall {
			config.Timeout = 50 * time.Millisecond
		}
		test, err := krping.New(config)
		testenv.Must(t, err)
		testenv.Equal(t, string(kind), FailureOf(test.Run(t.Context(), p.env(Spec{Path: path}.opener(), p.newUser(nil)))).Cause, want)
	}
	testenv.Equal(t, "a bad CRC", FailureOf(verbs.ErrBadCRC).Cause, finding.Corruption)
	testenv.Contains(t, p.Run(t.Context(), Spec{Path: path, Traffic: Traffic{Kind: "other"}}).Failure.Text, "Kind is out of range")
	server.Close()
	refused := p.Run(t.Context(), Spec{Path: path, Traffic: pings(1)}).Failure
	testenv.Equal(t, "with no server", refused.Cause == finding.NoListener && !refused.IsRejection, true)
}

func TestAServerTakesOnlyWhatItsLimitsAllow(t *testing.T) {
	p, welcome := newProber(), netip.MustParseAddr("127.0.0.1")
	path, _ := serve(t, p, "iwarp0", func(s *ServerSpec) { s.MaxClients, s.Admits = 1, func(a netip.Addr) bool { return a == welcome } })
	mustReject := func(spec Spec, why error) {
		t.Helper()
		spec.Count = 4
		failure := p.Run(t.Context(), spec).Failure
		testenv.Contains(t, failure.Text, why.Error())
		testenv.Equal(t, "being a rejection", failure.IsRejection, true)
	}
	path.From = welcome.Next()
	mustReject(Spec{Path: path, Traffic: pings(1)}, errNotAProbe)
	path.From = welcome
	for _, traffic := range []Traffic{
		{Kind: krping.Bandwidth, Size: 16 << 20, QPs: 4}, {Kind: krping.Bandwidth, QPs: 2}, {Kind: krping.Ping, Size: 65537},
		{Kind: krping.ReadLatency, Size: 1 << 20}, {Kind: krping.Bandwidth, Validate: true},
	} {
		mustReject(Spec{Path: path, Traffic: traffic}, errNotAProbe)
	}
	anonymous := newProber()
	anonymous.Devices.Software[0] = oddDevice{Device: anonymous.Devices.Software[0], isAnonymous: true}
	testenv.Equal(t, "a client that is not krpingd", anonymous.Run(t.Context(), Spec{Path: path, Traffic: pings(1)}).Passed(), false)

	ctx, stop := context.WithCancel(t.Context())
	first := p.Start(ctx, Spec{Path: path, Traffic: pings(0)})
	<-first.Connected()
	mustReject(Spec{Path: path, Traffic: pings(1)}, errFull)
	stop()
	first.Wait()
}

func TestProbesKeepWithinTheGuard(t *testing.T) {
	path, _ := serve(t, newProber(), "iwarp0", nil)
	tight := New(devices.NewSet("", 0), guard.New(1<<10, 100), false)
	testenv.Contains(t, tight.Run(t.Context(), Spec{Path: path, Traffic: pings(1)}).Failure.Text, "--max-memory")
	_, err := tight.Serve(t.Context(), ServerSpec{Device: "iwarp0", Addr: netip.AddrPortFrom(path.To.Addr(), 0)})
	testenv.Fails(t, err, unix.EAGAIN, "--max-memory")
	_, err = tight.OpenDatagramFlows(host.Endpoint{Device: "roce0"}, path.To.Addr(),
		FlowSpec{Largest: 1024, Count: FlowCount, Depth: FlowDepth})
	testenv.Fails(t, err, unix.EAGAIN, "--max-memory")
}

// An oddDevice connects with no hello, as rping does, or hangs in closing a QP until it is freed.
type oddDevice struct {
	verbs.Device
	isAnonymous bool
	freed       chan struct{}
	hangs       *atomic.Int32
}

func (d oddDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	return oddQP{qp, d}, err
}

type oddQP struct {
	verbs.QP
	device oddDevice
}

func (q oddQP) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	if q.device.isAnonymous {
		params.PrivateData = nil
	}
	return q.QP.Connect(ctx, route, params)
}

func (q oddQP) Close() error {
	if q.device.freed != nil {
		q.device.hangs.Add(1)
		<-q.device.freed
	}
	return q.QP.Close()
}

func hangingProber(t *testing.T) (*Prober, *atomic.Int32) {
	p := newProber()
	device := oddDevice{Device: p.Devices.Software[0], freed: make(chan struct{}), hangs: new(atomic.Int32)}
	p.Devices.Software[0], p.StuckLimit = device, 100*time.Millisecond
	t.Cleanup(func() { close(device.freed) })
	return p, device.hangs
}

func TestAProbeIsAbandonedIfTheDriverHangs(t *testing.T) {
	path, _ := serve(t, newProber(), "iwarp0", nil)
	p, _ := hangingProber(t)
	failure := p.Run(t.Context(), Spec{Path: path, Traffic: pings(1)}).Failure
	testenv.Contains(t, failure.Text, "stuck", "closing a QP")
	testenv.Equal(t, "the cause", failure.Cause, finding.Unexplained)
}

// startWatch returns a function that waits for a sample with the given cause. An answer has the empty cause.
func startWatch(t *testing.T, p *Prober, path Path) (await func(finding.Cause) Sample) {
	ctx, stop := context.WithCancel(testenv.Context(t))
	samples := make(chan Sample)
	var watching sync.WaitGroup
	watching.Go(func() {
		reads := Traffic{Kind: krping.ReadLatency, Size: 4096, Validate: true, Interval: time.Millisecond, Timeout: testenv.Patience}
		p.Watch(ctx, Spec{Path: path, Traffic: reads}, func(s Sample) {
			select {
			case samples <- s:
			case <-ctx.Done():
			}
		})
	})
	t.Cleanup(func() {
		stop()
		watching.Wait()
	})
	return func(cause finding.Cause) Sample {
		t.Helper()
		for {
			select {
			case s := <-samples:
				if s.Failure == nil && cause == "" || s.Failure != nil && s.Failure.Cause == cause {
					return s
				}
			case <-ctx.Done():
				t.Fatalf("no sample had the cause %q", cause)
			}
		}
	}
}

func TestAWatchFollowsAPeerThatRestarts(t *testing.T) {
	p := newProber()
	path, server := serve(t, p, "iwarp0", nil)
	await := startWatch(t, p, path)
	testenv.Equal(t, "having a latency", await("").Latency > 0, true)
	go server.Close()
	await(finding.Disconnected)
	await(finding.NoListener)
	serve(t, p, "iwarp0", func(s *ServerSpec) { s.Addr = path.To })
	await("")
}

func TestAWatchReportsAStuckDriverAndPilesUpNothing(t *testing.T) {
	path, server := serve(t, newProber(), "iwarp0", nil)
	p, hangs := hangingProber(t)
	await := startWatch(t, p, path)
	await("")
	go server.Close()
	testenv.Contains(t, await(finding.Unexplained).Failure.Text, "stuck")
	testenv.Equal(t, "the calls that hang", hangs.Load(), 1)
}
