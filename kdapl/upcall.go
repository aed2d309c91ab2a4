package kdapl

import "context"

// An Upcall is handed an event, on a goroutine of the EVD. more says that others are queued.
//
// If it panics, the EVD fails with [ErrInternal], the async EVD gets an [IACatastrophic], and the
// connection of the event's EP, if there is one, is broken.
type Upcall func(event Event, more bool)

// UpcallPolicy says whether an EVD hands its events to its upcall.
type UpcallPolicy int8

const (
	// UpcallDisable leaves events to [EVD.Dequeue] and [EVD.Wait].
	UpcallDisable UpcallPolicy = 0
	// UpcallSingleInstance makes one upcall at a time, in the order of the events.
	UpcallSingleInstance UpcallPolicy = 1
	// UpcallMany lets up to 16 upcalls overlap.
	UpcallMany UpcallPolicy = 100
	// UpcallTeardown is UpcallDisable, and the call that sets it waits for running upcalls. So an
	// upcall must not set it on its own EVD.
	UpcallTeardown UpcallPolicy = -1
)

func (p UpcallPolicy) instances() int {
	return map[UpcallPolicy]int{UpcallSingleInstance: 1, UpcallMany: 16}[p]
}

func (p UpcallPolicy) valid() bool {
	return p.instances() > 0 || p == UpcallDisable || p == UpcallTeardown
}

// upcalls is the part of an EVD that makes them. The EVD's lock guards it.
type upcalls struct {
	policy UpcallPolicy
	upcall Upcall
	// stopDispatchers tells the goroutines of the present policy to end.
	stopDispatchers context.CancelFunc
	// dispatchers counts the goroutines of all policies, and running those that are in the upcall.
	dispatchers, running int
}

// ModifyUpcall changes the policy and, unless it is nil, the upcall. Events that are already queued
// go to the upcall too.
func (evd *EVD) ModifyUpcall(policy UpcallPolicy, upcall Upcall) error {
	ia, err := lock(evd)
	if err != nil {
		return err
	}
	switch {
	case !policy.valid():
		err = badArgument(2).because("%d is not an upcall policy", policy)
	case policy.instances() > 0 && upcall == nil && evd.upcall == nil:
		err = badArgument(3).because("the policy needs an upcall")
	default:
		evd.setUpcall(policy, upcall)
	}
	ia.mu.Unlock()
	if err == nil && policy == UpcallTeardown {
		evd.mu.Lock()
		defer evd.mu.Unlock()
		for evd.running > 0 && evd.policy == UpcallTeardown {
			evd.sleep(nil)
		}
	}
	return err
}

// setUpcall is called with the IA locked.
func (evd *EVD) setUpcall(policy UpcallPolicy, upcall Upcall) {
	evd.mu.Lock()
	defer evd.mu.Unlock()
	evd.policy = policy
	if upcall != nil {
		evd.upcall = upcall
	}
	if evd.stopDispatchers != nil {
		evd.stopDispatchers()
	}
	ctx, stopDispatchers := context.WithCancel(context.Background())
	evd.stopDispatchers = stopDispatchers
	instances := policy.instances()
	for range instances {
		evd.dispatchers++
		go evd.dispatch(ctx, instances)
	}
}

// dispatch is a goroutine that makes upcalls, until it is stopped or the EVD ends.
func (evd *EVD) dispatch(ctx context.Context, instances int) {
	defer func() {
		evd.mu.Lock()
		defer evd.mu.Unlock()
		evd.dispatchers--
		evd.wakeAll()
	}()
	var current *EP
	err := catch(func() { evd.makeUpcalls(ctx, instances, &current) })
	if err == nil {
		return
	}
	evd.mu.Lock()
	evd.fail(ErrInternal.because("the EVD can make no more upcalls: %w", err))
	evd.mu.Unlock()
	if current != nil {
		_ = catch(func() { current.abort(Event{Number: ConnectionBroken, Err: err}) }) // the EVD has the first cause
	}
}

// makeUpcalls keeps in current the EP of the event that the upcall has. It counts the upcalls of an
// earlier policy too, so that a single instance stays single.
func (evd *EVD) makeUpcalls(ctx context.Context, instances int, current **EP) {
	w := evd.lockWaiter()
	defer w.unlock()
	due := func() bool { return evd.events.len() > 0 && evd.running < instances }
	for w.await(ctx, due) == nil && ctx.Err() == nil {
		event, upcall := evd.take(), evd.upcall
		more := evd.events.len() > 0
		evd.running++
		w.inUpcall, *current = true, event.EP
		evd.mu.Unlock()
		upcall(event, more)
		*current = nil
		w.relock()
		evd.wakeAll()
	}
}

// endUpcalls waits for the goroutines of an EVD that can no longer be modified.
func (evd *EVD) endUpcalls() {
	evd.mu.Lock()
	defer evd.mu.Unlock()
	if evd.stopDispatchers != nil {
		evd.stopDispatchers()
	}
	for evd.dispatchers > 0 {
		evd.sleep(nil)
	}
}
