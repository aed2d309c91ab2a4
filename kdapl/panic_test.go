package kdapl

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
)

func oops() { panic("oops") }

func (r *rig) panicked(err error) {
	r.Helper()
	testenv.Fails(r, err, unix.EIO, "panic: oops, at panic_test.go:")
}

func TestAPanicFailsOneObject(t *testing.T) {
	for name, test := range map[string]func(*rig, *hookedDevice){
		"Connect": panicInConnect, "Accept": panicInAccept, "Disconnect": panicInDisconnect, "Drain": panicInDrain,
		"Listen": panicInListen, "Upcall": panicInUpcall, "AsyncUpcall": panicInAsyncUpcall, "Dispatch": panicInDispatch,
		"Wait": panicInWait,
	} {
		t.Run(name, func(t *testing.T) {
			device := newHookedDevice("")
			r := rigOn(t, device, IAConfig{})
			test(r, device)
			r.pair() // the IA still works, and no lock stays held to stop its closing
		})
	}
}

func panicInConnect(r *rig, device *hookedDevice) {
	a := r.end()
	device.onNext("QP.Connect", oops)
	_, params := r.listen(PSPConsumer)
	r.must(a.Connect(params))
	r.panicked(r.expect(a.ConnectEVD, ConnectionBroken).Err)
	r.must(a.Reset())
}

func panicInAccept(r *rig, device *hookedDevice) {
	a, b := r.end(), r.end()
	device.onNext("Request.Accept", oops)
	requests, params := r.listen(PSPConsumer)
	r.must(a.Connect(params))
	r.must(r.expect(requests, ConnectionRequest).CR.Accept(b.EP, nil))
	r.panicked(r.expect(b.ConnectEVD, ConnectionAcceptError).Err)
	r.expect(a.ConnectEVD, ConnectionPeerRejected)
}

func panicInDisconnect(r *rig, device *hookedDevice) {
	a, _ := r.pair()
	device.onNext("QP.Disconnect", oops)
	r.must(a.Disconnect(Graceful))
	r.panicked(r.expect(a.ConnectEVD, ConnectionBroken).Err)
}

func panicInDrain(r *rig, device *hookedDevice) {
	a, b := r.pair()
	r.must(b.PostRecv(nil, 1))
	r.must(a.PostSend(nil, 1, 0))
	device.onNext("CQ.Wait", oops)
	r.must(a.Disconnect(Graceful))
	r.panicked(r.expect(a.ConnectEVD, ConnectionBroken).Err)
	r.completes(a.RequestEVD, 1, DTOSuccess)
}

func panicInListen(r *rig, device *hookedDevice) {
	device.onNext("Listener.Next", oops)
	r.listen(PSPConsumer)
	r.panicked(r.expect(r.ia.async, IACatastrophic).Err)
}

func panicInUpcall(r *rig, _ *hookedDevice) {
	a, b := r.pair()
	r.must(b.RecvEVD.ModifyUpcall(UpcallMany, func(Event, bool) { oops() }))
	r.must(b.PostRecv(nil, 1))
	r.must(a.PostSend(nil, 1, 0))
	r.panicked(r.expect(r.ia.async, IACatastrophic).Err)
	r.panicked(r.expect(b.ConnectEVD, ConnectionBroken).Err)
	r.panicked(errorOf(b.RecvEVD.Dequeue()))
	r.must(b.RecvEVD.ModifyUpcall(UpcallTeardown, nil))
}

func panicInAsyncUpcall(r *rig, _ *hookedDevice) {
	entered := make(chan struct{})
	r.must(r.ia.async.ModifyUpcall(UpcallSingleInstance, func(Event, bool) {
		close(entered)
		oops()
	}))
	r.ia.async.post(Event{Number: SRQLowWatermark})
	<-entered
	r.panicked(errorOf(r.ia.async.Wait(r.ctx)))
}

func panicInDispatch(r *rig, device *hookedDevice) {
	device.onNext("CQ.Wait", oops)
	evd := must(r.ia.CreateEVD(EVDConfig{QueueLen: 1, Flags: EVDDTO, Policy: UpcallSingleInstance, Upcall: func(Event, bool) {}}))
	r.panicked(r.expect(r.ia.async, IACatastrophic).Err)
	r.must(evd.Free())
}

// panicInWait is on the caller's goroutine, so the panic is the caller's to catch.
func panicInWait(r *rig, device *hookedDevice) {
	evd := r.evd(1, EVDDTO)
	device.onNext("CQ.Wait", oops)
	r.panicked(catch(func() { _, _ = evd.Wait(r.ctx) }))
	r.must(evd.Free())
}
