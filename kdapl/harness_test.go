package kdapl

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
	"github.com/krpingd/krpingd/verbs/roce"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

const loopbackEntry = `lo u1.2 threadsafe default none dapl.1.2 "127.0.0.1 0" ""`

func registryOf(devices ...verbs.Device) *Registry {
	return NewRegistry(RegistryConfig{Devices: func() []verbs.Device { return devices }})
}

// A rig is an IA on loopback, with a PZ. It is closed abruptly at the end.
type rig struct {
	*testing.T
	ctx  context.Context
	addr netip.Addr
	ia   *IA
	pz   *PZ
}

func newRig(t *testing.T) *rig { return rigOn(t, iwarp.New(iwarp.Config{}), IAConfig{}) }

func rigOn(t *testing.T, device verbs.Device, config IAConfig) *rig {
	return rigAt(t, device, loopback, config)
}

func rigAt(t *testing.T, device verbs.Device, addr netip.Addr, config IAConfig) *rig {
	registry := registryOf(device)
	testenv.Must(t, registry.Add(strings.Replace(loopbackEntry, loopback.String(), addr.String(), 1)))
	r := &rig{T: t, ctx: testenv.Context(t), addr: addr}
	r.ia = must(registry.Open("lo", config))
	r.pz = must(r.ia.CreatePZ())
	t.Cleanup(func() {
		if err := r.ia.Close(Abrupt); err != nil && !errors.Is(err, ErrInvalidHandle) {
			t.Error(err)
		}
		testenv.Equal(t, "the number of open IAs", len(registry.Usage()), 0)
	})
	return r
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func (r *rig) must(err error) {
	r.Helper()
	testenv.Must(r, err)
}

// gives takes the code as a number, so that the tests do not trust the package's own table.
func (r *rig) gives(want Code, err error, phrases ...string) {
	r.Helper()
	if got := codeOf(err); got != want {
		r.Fatalf("the code is %#x, want %#x (%v): %v", uint32(got), uint32(want), want, err)
	}
	if len(phrases) > 0 {
		testenv.Contains(r, err.Error(), phrases...)
	}
}

func (r *rig) evd(length int, flags EVDFlags) *EVD {
	return must(r.ia.CreateEVD(EVDConfig{QueueLen: length, Flags: flags}))
}

func (r *rig) expect(evd *EVD, number EventNumber) Event {
	r.Helper()
	event, err := evd.Wait(r.ctx)
	r.must(err)
	if event.Number != number {
		r.Fatalf("the event is %v (%v), want %v", event.Number, event.Err, number)
	}
	return event
}

func (r *rig) completes(evd *EVD, cookie uint64, status Status) Event {
	r.Helper()
	event := r.expect(evd, DTOCompletion)
	if event.Cookie != cookie || event.Status != status {
		r.Fatalf("DTO %d ended with %v (%v), want DTO %d with %v", event.Cookie, event.Status, event.Err, cookie, status)
	}
	return event
}

func (r *rig) empty(evd *EVD) {
	r.Helper()
	r.gives(0x800d0000, errorOf(evd.Dequeue()))
}

// An end is an EP with EVDs of its own.
type end struct {
	*EP
	EPConfig
}

func (r *rig) end(changes ...func(*EPConfig)) end {
	config := EPConfig{PZ: r.pz, RecvEVD: r.evd(16, EVDDTO), RequestEVD: r.evd(16, EVDDTO|EVDRMRBind), ConnectEVD: r.evd(8, EVDConnection)}
	for _, change := range changes {
		change(&config)
	}
	return end{must(r.ia.CreateEP(config)), config}
}

func (r *rig) listen(flag PSPFlag) (*EVD, ConnectParams) {
	evd := r.evd(8, EVDCR)
	params := paramsFor(must(must(r.ia.CreatePSP(0, evd, flag)).Query()).Qualifier)
	params.Addr = r.addr
	return evd, params
}

func paramsFor(qualifier Qualifier) ConnectParams {
	return ConnectParams{Addr: loopback, Qualifier: qualifier, Timeout: Forever}
}

func (r *rig) connect(active, passive end) {
	r.Helper()
	requests, params := r.listen(PSPConsumer)
	r.must(active.Connect(params))
	r.must(r.expect(requests, ConnectionRequest).CR.Accept(passive.EP, nil))
	r.expect(active.ConnectEVD, ConnectionEstablished)
	r.expect(passive.ConnectEVD, ConnectionEstablished)
}

func (r *rig) pair() (active, passive end) {
	active, passive = r.end(), r.end()
	r.connect(active, passive)
	return active, passive
}

// memory returns an LMR with all privileges that holds text.
func (r *rig) memory(text string) *LMR {
	lmr := must(r.pz.CreateLMR(len(text), AllPrivileges))
	copy(lmr.Bytes(), text)
	return lmr
}

func (r *rig) blank(size int) *LMR { return r.memory(strings.Repeat(".", size)) }

func all(lmr *LMR) []Segment          { return []Segment{{LMR: lmr, Length: len(lmr.Bytes())}} }
func remoteOf(lmr *LMR) RemoteSegment { return must(lmr.Query()).Remote }

// onDevice tries the calls that neither tool makes.
func onDevice(t *testing.T, device verbs.Device, addr netip.Addr) {
	for name, test := range map[string]func(*rig){
		"Transfers": transfers, "RMR": rmrs, "SRQ": srqs, "Graceful": gracefulDisconnect, "Modify": modifyKeepsReceives, "Repeat": repeats,
	} {
		t.Run(name, func(t *testing.T) { test(rigAt(t, device, addr, IAConfig{})) })
	}
}

func TestOnRoCE(t *testing.T) { onDevice(t, roce.New(roce.Config{}), testenv.NeedRoCEAddr(t)) }
