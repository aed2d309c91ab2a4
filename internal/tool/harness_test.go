package tool

import (
	"context"
	"fmt"
	"math"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
	"github.com/krpingd/krpingd/verbs/roce"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A bench has the adapter "good" at an address of its own, and "bad0a" on a device that misbehaves.
type bench struct {
	*testing.T
	ctx      context.Context
	addr     netip.Addr
	bad      *badDevice
	adapters *devices.Adapters
	sessions *session.Table

	mu  sync.Mutex
	log strings.Builder
}

type fakeKernel []ibverbs.Entry

func (k fakeKernel) Devices() []ibverbs.Entry               { return k }
func (fakeKernel) Close() error                             { return nil }
func (fakeKernel) Serving(netip.Addr) (verbs.Device, error) { return nil, unix.ENODEV }

// benches gives each an address of its own, so that they can run at once.
var benches atomic.Int32

func newBench(t *testing.T, kernel ...ibverbs.Entry) *bench {
	pid, n := os.Getpid(), benches.Add(1)
	b := &bench{
		T: t, ctx: testenv.Context(t), addr: netip.AddrFrom4([4]byte{127, byte(pid%127 + 128), byte(n >> 8), byte(n)}),
		bad: &badDevice{Device: iwarp.New(iwarp.Config{Name: "bad0"})},
	}
	b.sessions = session.NewTable(kmsg.New(kmsg.DefaultSize, func(_ zerolog.Level, _ uint64, line string) error {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.log.WriteString(line + "\n")
		return nil
	}), session.DefaultLimits())
	b.adapters = devices.NewAdapters(&devices.Set{Software: []verbs.Device{iwarp.New(iwarp.Config{}), b.bad, roce.New(roce.Config{})}, Kernel: fakeKernel(kernel)}, nil)
	b.addGood()
	t.Cleanup(func() {
		b.sessions.Close()
		testenv.Equal(t, "dat/objects", string(b.adapters.Objects()), "")
	})
	return b
}

// newBenchOn has "good", and krping's tests, on a software device.
func newBenchOn(t *testing.T, device string) *bench {
	b := newBench(t)
	b.adapters.Set.Default = device
	if device == "roce0" {
		b.addr = testenv.NeedRoCEAddr(t)
		testenv.Must(t, b.adapters.Remove("good"))
		b.addGood()
	}
	return b
}

func (b *bench) addGood() {
	testenv.Must(b, b.adapters.Add(fmt.Sprintf(`good u2.0 threadsafe default - dapl.2.0 "%v 0" ""`, b.addr)))
}

// start takes the tool's name as the first word, and puts the bench's address for HOST.
func (b *bench) start(line string) *session.Session {
	name, command, _ := strings.Cut(strings.ReplaceAll(line, "HOST", b.addr.String()), " ")
	program, _ := Named(name)
	return b.host().Parse(program, command, session.Self()).Start()
}

func (b *bench) host() Host {
	return Host{Sessions: b.sessions, Guard: guard.New(math.MaxInt64, math.MaxInt64), Devices: b.adapters.Set, Adapters: b.adapters}
}

func (b *bench) serve(line string) *session.Session {
	b.Helper()
	s := b.start(line)
	testenv.Must(b, s.Wait(b.ctx, true))
	return s
}

func (b *bench) wait(s *session.Session) error { return s.Wait(b.ctx, false) }
func (b *bench) run(line string) error         { return b.wait(b.start(line)) }

func (b *bench) logged() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.log.String()
}

// A badDevice serves clients. Its fields are set before a test starts.
type badDevice struct {
	verbs.Device
	// corrupts is the length of the messages in which it flips a bit, at offset flips.
	corrupts, flips int
	sparesWrites    bool
	// lingers keeps a QP connected until it is closed.
	lingers chan struct{}
	// Every PD after maxPDs fails.
	pds, maxPDs int
}

func (d *badDevice) CreatePD() (verbs.PD, error) {
	d.pds++
	if d.maxPDs != 0 && d.pds > d.maxPDs {
		return nil, unix.ENOMEM
	}
	return d.Device.CreatePD()
}

func (d *badDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	return badQP{qp, d}, err
}

type badQP struct {
	verbs.QP
	device *badDevice
}

// PostSend flips the bit back, since a short message has gone to the socket by then.
func (q badQP) PostSend(requests []verbs.SendRequest) (int, error) {
	carries := requests[0].Op == verbs.OpSend || requests[0].Op == verbs.OpWrite && !q.device.sparesWrites
	if local := requests[0].Local; carries && len(local) > 0 && len(local[0].Bytes) == q.device.corrupts {
		flip := func() { local[0].Bytes[q.device.flips] ^= 0x40 }
		flip()
		defer flip()
	}
	return q.QP.PostSend(requests)
}

func (q badQP) Disconnect() {
	if q.device.lingers != nil {
		<-q.device.lingers
	}
	q.QP.Disconnect()
}
