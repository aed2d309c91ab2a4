package kdapl

import (
	"context"
	"reflect"
	"sync"

	"github.com/krpingd/krpingd/verbs"
)

// EVDFlags say which events an EVD takes.
type EVDFlags uint16

// The streams of events. An EVD cannot have both EVDDTO and EVDConnection, and only an IA's own
// has EVDAsync.
const (
	EVDSoftware   EVDFlags = 0x001
	EVDCR         EVDFlags = 0x010
	EVDDTO        EVDFlags = 0x020
	EVDConnection EVDFlags = 0x040
	EVDRMRBind    EVDFlags = 0x080
	EVDAsync      EVDFlags = 0x100
)

// cqSlack is room for the flushes of an EP with the default attributes, and for markers.
const cqSlack = 48

// An EVD (event dispatcher) is a queue of events.
//
// An event that finds it full is lost, or rejected if it is a request, and the async EVD gets an
// [EVDOverflow]. An EVD that has lost a completion, or an async EVD that has lost anything, gives
// [ErrInvalidState] after its last event.
type EVD struct {
	handle
	flags EVDFlags
	// discards marks the private EVD of a queue for which the program named none.
	discards bool
	cq       verbs.CQ

	mu     sync.Mutex
	length int
	events fifo[Event]
	// dead is why there will be no more events.
	dead error
	// changed is made when someone sleeps, and closed to wake them all.
	changed chan struct{}
	poller
	upcalls
}

// EVDConfig describes an EVD.
type EVDConfig struct {
	QueueLen int
	Flags    EVDFlags
	Policy   UpcallPolicy
	Upcall   Upcall
}

func (evd *EVD) identify() (*handle, kind) {
	if evd == nil {
		return nil, kindEVD
	}
	return &evd.handle, kindEVD
}

// CreateEVD makes an event dispatcher.
func (ia *IA) CreateEVD(config EVDConfig) (*EVD, error) {
	if _, err := lock(ia); err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	evd, flags := new(EVD), config.Flags
	ia.trace.printf("kDAPL: dapl_evd_kcreate(%v, %d, %d, %v, %X, %v)",
		at(ia), config.QueueLen, config.Policy, pointer(reflect.ValueOf(config.Upcall).Pointer()), flags, at(evd))
	switch {
	case !config.Policy.valid():
		return nil, badArgument(3).because("%d is not an upcall policy", config.Policy)
	case config.Policy.instances() > 0 && config.Upcall == nil:
		return nil, badArgument(4).because("the policy needs an upcall")
	case flags == 0 || flags&^(EVDSoftware|EVDCR|EVDDTO|EVDConnection|EVDRMRBind) != 0:
		return nil, badArgument(5).because("an EVD cannot have the flags %#x", flags)
	case flags&EVDDTO != 0 && flags&EVDConnection != 0:
		return nil, badArgument(5).because("an EVD cannot take both DTO and connection events")
	}
	if err := evd.open(ia, config.QueueLen, flags); err != nil {
		return nil, err
	}
	ia.adopt(evd)
	evd.setUpcall(config.Policy, config.Upcall)
	return evd, nil
}

func (evd *EVD) open(ia *IA, length int, flags EVDFlags) (err error) {
	if err := ia.checkQueueLen(length); err != nil {
		return err
	}
	evd.ia, evd.length, evd.flags = ia, length, flags
	if flags&EVDDTO == 0 {
		return nil
	}
	if evd.cq, err = ia.device.CreateCQ(ia.cqDepth(length)); err != nil {
		return ia.deviceError("create an EVD", noEVD, err)
	}
	evd.pairs = make(map[uint32]*queuePair)
	return nil
}

func (ia *IA) cqDepth(length int) int { return min(length+cqSlack, ia.info.Limits.CQDepth) }

func (ia *IA) checkQueueLen(length int) error {
	switch most := ia.info.Limits.CQDepth; {
	case length < 1:
		return badArgument(2).because("an EVD cannot have a length of %d", length)
	case length > most:
		return noEVD.because("an EVD of adapter %s holds at most %d events, not %d", ia.adapter.Name, most, length)
	}
	return nil
}

// Dequeue returns the oldest event, or a bare [ErrQueueEmpty]. It never blocks.
func (evd *EVD) Dequeue() (Event, error) {
	if err := checkLive(evd); err != nil {
		return Event{}, err
	}
	evd.mu.Lock()
	defer evd.mu.Unlock()
	if evd.events.len() == 0 {
		evd.pollOnce()
	}
	switch {
	case evd.events.len() > 0:
		return evd.take(), nil
	case evd.dead != nil:
		return Event{}, evd.dead
	}
	return Event{}, ErrQueueEmpty
}

// Wait returns the oldest event, once there is one. It gives [ErrTimeoutExpired] at the deadline of
// ctx and [ErrInterruptedCall] if ctx is cancelled, each with the context's cause, and [ErrAbort] if
// the EVD is freed.
func (evd *EVD) Wait(ctx context.Context) (Event, error) {
	if err := checkLive(evd); err != nil {
		return Event{}, err
	}
	w := evd.lockWaiter()
	defer w.unlock()
	if err := w.await(ctx, func() bool { return evd.events.len() > 0 }); err != nil {
		return Event{}, err
	}
	return evd.take(), nil
}

func (evd *EVD) take() Event {
	evd.wakeAll() // for whoever waits for room
	return evd.events.pop()
}

// PostSoftware queues a [SoftwareEvent], or gives [ErrQueueFull].
func (evd *EVD) PostSoftware(cookie uint64) error {
	if err := checkLive(evd); err != nil {
		return err
	}
	if evd.flags&EVDSoftware == 0 {
		return badArgument(1).because("the EVD lacks EVDSoftware")
	}
	evd.mu.Lock()
	defer evd.mu.Unlock()
	if evd.dead != nil {
		return evd.dead
	}
	if !evd.offer(Event{Number: SoftwareEvent, Cookie: cookie}) {
		return ErrQueueFull.because("the EVD holds its %d events", evd.length)
	}
	return nil
}

// post queues an event that does not come from the CQ, and reports whether there was room.
func (evd *EVD) post(event Event) bool {
	evd.mu.Lock()
	defer evd.mu.Unlock()
	switch {
	case evd.dead != nil:
	case evd.offer(event):
		return true
	case evd.flags&EVDAsync != 0:
		evd.die(ErrInvalidState.because("the async EVD overflowed its length of %d", evd.length))
	default:
		evd.reportOverflow(ErrQueueFull.because("an EVD of length %d lost a %v", evd.length, event.Number))
	}
	return false
}

func (evd *EVD) offer(event Event) bool {
	if evd.events.len() >= evd.length {
		return false
	}
	evd.events.push(event)
	evd.wakeAll()
	return true
}

func (evd *EVD) reportOverflow(why error) {
	evd.ia.async.post(Event{Number: EVDOverflow, EVD: evd, Err: why})
}

func (evd *EVD) die(why error) {
	evd.dead = why
	evd.wakeAll()
}

// Resize changes the length of the queue. Not every device can make one with [EVDDTO] longer.
func (evd *EVD) Resize(length int) error {
	ia, err := lock(evd)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	if err := ia.checkQueueLen(length); err != nil {
		return err
	}
	evd.mu.Lock()
	defer evd.mu.Unlock()
	evd.collect()
	if evd.events.len() > length {
		return ErrInvalidState.because("the EVD holds %d events, which is more than %d", evd.events.len(), length)
	}
	if evd.cq != nil && evd.dead == nil {
		if err := evd.cq.Grow(ia.cqDepth(length)); err != nil {
			return ia.deviceError("resize the EVD", noEVD, err)
		}
	}
	evd.length = length
	return nil
}

// EVDInfo describes an EVD.
type EVDInfo struct {
	IA *IA
	EVDConfig
}

// Query describes the EVD.
func (evd *EVD) Query() (EVDInfo, error) {
	if err := checkLive(evd); err != nil {
		return EVDInfo{}, err
	}
	evd.mu.Lock()
	defer evd.mu.Unlock()
	return EVDInfo{IA: evd.ia, EVDConfig: EVDConfig{QueueLen: evd.length, Flags: evd.flags, Policy: evd.policy, Upcall: evd.upcall}}, nil
}

// Free frees the EVD, unless it is the async one, or an EP or a service point names it. Requests
// that it still holds are rejected. It waits for running upcalls, so its own must not call it.
func (evd *EVD) Free() error {
	ia, err := lock(evd)
	if err != nil {
		return err
	}
	if evd.users > 0 {
		defer ia.mu.Unlock()
		return evd.traceFree(func() error { return evdInUse.because("the IA, an EP or a service point still uses the EVD") })
	}
	err = evd.release()
	ia.mu.Unlock()
	evd.endUpcalls() // which may be waiting for that lock
	return err
}

func (evd *EVD) traceFree(free func() error) error {
	evd.ia.trace.printf("kDAPL: dapl_evd_free (%v)", at(evd))
	err := free()
	evd.ia.trace.returns("dapl_evd_free", err)
	return err
}

func (evd *EVD) release() error {
	evd.ia.disown(evd)
	return evd.traceFree(evd.close)
}

func (evd *EVD) close() error {
	evd.mu.Lock()
	evd.die(ErrAbort.because("the EVD was freed"))
	evd.stopPolling()
	left := evd.events.all()
	evd.events = fifo[Event]{}
	evd.mu.Unlock()
	for _, event := range left {
		if evd.ia.owns(event.CR) {
			_ = event.CR.release() // nobody is left to tell
		}
	}
	if evd.cq == nil {
		return nil
	}
	return evd.ia.closed(kindEVD, evd.cq.Close())
}
