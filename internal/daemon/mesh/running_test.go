package mesh

import (
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/internal/tool"
	"github.com/krpingd/krpingd/verbs"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func newTools(t *testing.T, device string) (tool.Host, *kmsg.Log) {
	log := kmsg.New(kmsg.DefaultSize, nil)
	tools := tool.Host{Sessions: session.NewTable(log, session.DefaultLimits()), Guard: guard.New(math.MaxInt64, 10),
		Devices: devices.NewSet(device, 0)}
	t.Cleanup(tools.Sessions.Close)
	return tools, log
}

// watchAPeer returns a mesh that has one watch, of a server on loopback. A real list could not name that peer, which is this host.
func watchAPeer(t *testing.T, wrap func(verbs.Device) verbs.Device) (*Mesh, *session.Session) {
	peer, _ := newTools(t, "iwarp0")
	server := peer.StartServer(netip.AddrPortFrom(loopback, 0))
	testenv.Must(t, server.Wait(t.Context(), true))
	tools, log := newTools(t, "iwarp0")
	tools.Devices.Software[0] = wrap(tools.Devices.Software[0])
	options := Options{Port: server.Progress().Local.Port(), Interval: 10 * time.Millisecond, BandwidthEvery: 10 * time.Millisecond}
	m := &Mesh{options: options, prober: tools.Prober(session.Self()), log: log}
	m.state = state{readAt: time.Now(), watches: m.reconcile(t.Context(), nil, []target{targetAt(loopback)})}
	t.Cleanup(m.workers.Wait)
	awaitProbe(t, m, "an answer", func(p attach.Probe) bool { return p.IsUp && p.LatencyUS > 0 })
	return m, server
}

func targetAt(addr netip.Addr) target {
	return target{labels: labels{peer: "peer", device: "iwarp0"}, link: link{deviceName: "iwarp0", transport: verbs.IWARP, addr: addr}}
}

func asItIs(d verbs.Device) verbs.Device { return d }

func awaitProbe(t *testing.T, m *Mesh, what string, matches func(attach.Probe) bool) {
	t.Helper()
	testenv.Eventually(t, what, func() bool { return matches(m.Status().Probes[0]) })
}

func seriesOf(t *testing.T, m *Mesh) string {
	registry := prometheus.NewRegistry()
	testenv.Must(t, registry.Register(m.Collector()))
	families, err := registry.Gather()
	testenv.Must(t, err)
	var text strings.Builder
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&text, family)
		testenv.Must(t, err)
	}
	return text.String()
}

func TestTheSeriesFollowAPeerThatEnds(t *testing.T) {
	t.Parallel()
	m, server := watchAPeer(t, asItIs)
	m.workers.Go(func() { m.measureBandwidth(t.Context()) })
	awaitProbe(t, m, "a bandwidth", func(p attach.Probe) bool { return p.Gbps > 0 })
	testenv.Contains(t, seriesOf(t, m), `krpingd_mesh_up{device="iwarp0",peer="peer"} 1`)
	server.Stop(session.ErrStopRequested)
	awaitProbe(t, m, "a refusal", func(p attach.Probe) bool { return p.Cause == finding.NoListener && p.Gbps == 0 && p.LatencyUS == 0 })
	testenv.Contains(t, seriesOf(t, m), `failures_total{cause="disconnected",device="iwarp0",peer="peer"} 1`,
		`_up{device="iwarp0",peer="peer"} 0`)
}

// A hangingDevice does not return from closing a QP until freed is closed.
type hangingDevice struct {
	verbs.Device
	freed <-chan struct{}
}

type hangingQP struct {
	verbs.QP
	freed <-chan struct{}
}

func (d hangingDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	return hangingQP{qp, d.freed}, err
}

func (q hangingQP) Close() error {
	<-q.freed
	return q.QP.Close()
}

func TestADeadPeerIsDownAlthoughTheDriverHangs(t *testing.T) {
	t.Parallel()
	m, server := watchAPeer(t, func(d verbs.Device) verbs.Device { return hangingDevice{d, t.Context().Done()} })
	server.Stop(session.ErrStopRequested)
	awaitProbe(t, m, "the probe to be down", func(p attach.Probe) bool { return !p.IsUp })
	testenv.Contains(t, m.Status().Probes[0].Error, "has reported nothing") // That is long before the driver counts as stuck.
	testenv.Contains(t, seriesOf(t, m), `krpingd_mesh_up{device="iwarp0",peer="peer"} 0`)
}

func TestAnAnswerFromAnOldAddressDoesNotCount(t *testing.T) {
	t.Parallel()
	m, _ := watchAPeer(t, asItIs)
	m.reconcile(t.Context(), m.current().watches, []target{targetAt(loopback.Next())})
	testenv.Equal(t, "being up at once", m.Status().Probes[0].IsUp, false)
	awaitProbe(t, m, "a refusal", func(p attach.Probe) bool { return p.Cause == finding.NoListener })
}

func startAlone(t *testing.T, tools tool.Host, log *kmsg.Log) *Mesh {
	hosts := filepath.Join(t.TempDir(), "hosts")
	testenv.Must(t, os.WriteFile(hosts, []byte("127.0.0.1\n"), 0o600))
	m, err := Start(t.Context(), Options{Source: hosts, Interval: time.Second}, tools, log)
	testenv.Must(t, err)
	t.Cleanup(m.Close)
	return m
}

func TestAServerThatWasStoppedComesBack(t *testing.T) {
	t.Parallel()
	tools, log := newTools(t, "iwarp0")
	m := startAlone(t, tools, log)
	first := tools.Sessions.Live("")[0]
	first.Stop(session.ErrStopRequested)
	<-first.Done()
	testenv.Eventually(t, "a new server", func() bool {
		live := tools.Sessions.Live("")
		return len(live) == 1 && live[0].Progress().State == session.Listening
	})
	testenv.Equal(t, "the server's error", m.Status().ServerError, "")
}

func TestAServerThatCannotComeBackIsReported(t *testing.T) {
	t.Parallel()
	tools, log := newTools(t, "iwarp0")
	tools.Guard = guard.New(math.MaxInt64, 1)
	m := startAlone(t, tools, log)
	// Another server takes the only place for a listener. It tries again if the mesh's server was quicker.
	testenv.Eventually(t, "another server", func() bool {
		for _, s := range tools.Sessions.Live("") {
			s.Stop(session.ErrStopRequested)
			<-s.Done()
		}
		return tools.StartServer(netip.AddrPortFrom(loopback, 0)).Wait(t.Context(), true) == nil
	})
	testenv.Eventually(t, "the report", func() bool { return strings.Contains(m.Status().ServerError, "limit of 1 listeners") })
}

func TestWithNoNICTheMeshWaitsAndUsesNoSoftware(t *testing.T) {
	t.Parallel()
	tools, log := newTools(t, "")
	if tools.Devices.CheckKernel() == nil {
		t.Skip("this host has an RDMA device")
	}
	m := startAlone(t, tools, log)
	testenv.Contains(t, m.Status().DeviceError, "--device roce0")
	testenv.Contains(t, seriesOf(t, m), "krpingd_mesh_device_ok 0")
	testenv.Equal(t, "the sessions", len(tools.Sessions.Live("")), 0)
}
