package kdapl

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestEVDRefusals(t *testing.T) {
	r := newRig(t)
	create := func(config EVDConfig) error { return errorOf(r.ia.CreateEVD(config)) }
	r.gives(0x80060025, create(EVDConfig{Flags: EVDDTO}))
	r.gives(0x80030005, create(EVDConfig{QueueLen: 1 << 30, Flags: EVDDTO}))
	r.gives(0x80060028, create(EVDConfig{QueueLen: 1, Flags: EVDDTO | EVDConnection}))
	r.gives(0x80060028, create(EVDConfig{QueueLen: 1, Flags: EVDAsync}))
	r.gives(0x80060026, create(EVDConfig{QueueLen: 1, Flags: EVDCR, Policy: 2}))
	r.gives(0x80060027, create(EVDConfig{QueueLen: 1, Flags: EVDCR, Policy: UpcallMany}))
	r.gives(0x80060024, r.evd(1, EVDCR).PostSoftware(0))
	r.gives(0x80070049, must(r.ia.Query()).AsyncEVD.Free())

	evd := r.evd(2, EVDSoftware)
	r.empty(evd)
	r.must(evd.PostSoftware(1))
	r.must(evd.PostSoftware(2))
	r.gives(0x800e0000, evd.PostSoftware(3))
	r.gives(0x80070000, evd.Resize(1))
	r.must(evd.Resize(3))
	r.must(evd.PostSoftware(3))
	for cookie := range uint64(3) {
		testenv.Equal(t, "the cookie", r.expect(evd, SoftwareEvent).Cookie, cookie+1)
	}
}

func TestEveryWaitEnds(t *testing.T) {
	for _, flags := range []EVDFlags{EVDSoftware, EVDSoftware | EVDDTO} {
		r := newRig(t)
		evd := r.evd(8, flags)
		expired, cancel := context.WithTimeout(r.ctx, 1000)
		r.gives(0x800f0000, errorOf(evd.Wait(expired)))
		cancel()
		interrupted, interrupt := context.WithCancelCause(r.ctx)
		go interrupt(unix.EINTR)
		_, err := evd.Wait(interrupted)
		testenv.Fails(t, err, unix.EINTR, "DAT_INTERRUPTED_CALL")

		results := make(chan error)
		for range 3 {
			go func() { results <- errorOf(evd.Wait(r.ctx)) }()
		}
		r.must(evd.PostSoftware(0))
		r.must(<-results)
		r.must(evd.Free())
		for range 2 {
			if code := codeOf(<-results); code != ErrAbort && code != ErrInvalidHandle { // if it came too late to wait
				t.Fatalf("a wait on a freed EVD gave %v", code)
			}
		}
	}
}

func TestSingleInstanceKeepsOrder(t *testing.T) {
	r := newRig(t)
	a, b := r.pair()
	var running atomic.Int32
	cookies := make(chan uint64, 10)
	upcall := func(event Event, _ bool) {
		if running.Add(1) > 1 {
			t.Error("two upcalls overlap")
		}
		cookies <- event.Cookie
		running.Add(-1)
	}
	for cookie := range uint64(10) {
		r.must(b.RecvEVD.ModifyUpcall(UpcallSingleInstance, upcall))
		r.must(b.PostRecv(nil, cookie))
		r.must(a.PostSend(nil, 0, 0))
	}
	for want := range uint64(10) {
		testenv.Equal(t, "the cookie", <-cookies, want)
	}
	r.empty(b.RecvEVD)
}

func TestManyOverlapAndTeardownWaits(t *testing.T) {
	r := newRig(t)
	var entered sync.WaitGroup
	var left atomic.Int32
	release := make(chan struct{})
	evd := must(r.ia.CreateEVD(EVDConfig{QueueLen: 8, Flags: EVDSoftware, Policy: UpcallMany, Upcall: func(Event, bool) {
		entered.Done()
		<-release
		left.Add(1)
	}}))
	entered.Add(3)
	for range 3 {
		r.must(evd.PostSoftware(0))
	}
	entered.Wait()
	r.must(evd.ModifyUpcall(UpcallDisable, nil))
	r.must(evd.PostSoftware(7))
	go close(release)
	r.must(evd.ModifyUpcall(UpcallTeardown, nil))
	testenv.Equal(t, "the upcalls that have ended", left.Load(), 3)
	testenv.Equal(t, "the event that waited", must(evd.Dequeue()).Cookie, 7)
}

func TestUpcallIsToldOfMoreAndMayCallBack(t *testing.T) {
	r := newRig(t)
	evd, more := r.evd(8, EVDSoftware), make(chan bool)
	r.must(evd.PostSoftware(0))
	r.must(evd.PostSoftware(0))
	r.must(evd.ModifyUpcall(UpcallSingleInstance, func(_ Event, others bool) {
		more <- others
		_, _ = r.ia.CreatePZ() // which races with the close
	}))
	testenv.Equal(t, "the flags", [2]bool{<-more, <-more}, [2]bool{true, false})
}

func TestOverflow(t *testing.T) {
	r := rigOn(t, newNIC("iwarp0", nil).Device, IAConfig{AsyncQueueLen: 2})
	async := must(r.ia.Query()).AsyncEVD

	requests := r.evd(1, EVDCR)
	params := paramsFor(must(must(r.ia.CreatePSP(0, requests, PSPConsumer)).Query()).Qualifier)
	both := r.evd(8, EVDConnection)
	for range 2 {
		r.must(r.end(func(c *EPConfig) { c.ConnectEVD = both }).Connect(params))
	}
	r.expect(both, ConnectionPeerRejected)
	testenv.Equal(t, "the EVD that overflowed", r.expect(async, EVDOverflow).EVD, requests)

	flood := func() *EVD {
		e := r.end(func(c *EPConfig) { c.RecvEVD, c.Attr = r.evd(1, EVDDTO), &EPAttr{RecvDTOs: 200} })
		for range 200 {
			r.must(e.PostRecv(nil, 0))
		}
		r.must(e.Free())
		return e.RecvEVD
	}
	drained := func(evd *EVD) (err error) {
		for err == nil {
			_, err = evd.Dequeue()
		}
		return err
	}
	r.gives(0x80070000, drained(flood()), "lost completions")
	flood()
	flood()
	r.gives(0x80070000, drained(async), "async EVD overflowed")
}

func TestResizeKeepsAConnectionsCompletions(t *testing.T) {
	r := newRig(t)
	a, b := r.end(func(c *EPConfig) { c.Attr = &EPAttr{RequestDTOs: 500} }), r.end()
	r.connect(a, b)
	for cookie := range uint64(500) {
		r.must(a.PostWrite(nil, RemoteSegment{}, cookie, 0))
		if cookie == 10 {
			r.must(a.RequestEVD.Resize(500))
		}
	}
	for cookie := range uint64(500) {
		r.completes(a.RequestEVD, cookie, DTOSuccess)
	}
}
