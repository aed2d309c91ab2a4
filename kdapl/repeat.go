package kdapl

import (
	"context"
	"slices"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

// A Repetition is an RDMA Read or Write for [EP.Repeat].
type Repetition struct {
	Op     Op
	Local  []Segment
	Remote RemoteSegment
	// Flags may have [More].
	Flags CompletionFlags
	// Depth is how many are in flight. With 0 they go one at a time, and are timed.
	Depth int
	// Probe, if set, takes a Read that follows each timed Write, and so shows that it has arrived.
	Probe []Segment
	// Spin keeps the caller from sleeping.
	Spin bool
}

// Repeat is the benchmark loop of kdapltest, and is not part of DAT. Its callback takes an internal type,
// so programs outside this module cannot use it.
//
// It repeats one DTO at the speed of the device, which posting each DTO and taking its event would hide.
// It calls report at the start and then about every millisecond, and report returns the total number to do.
// The DTOs give no events. The returned event describes the last DTO.
//
// The EP's request EVD must be for its requests alone, and the EP must have none in flight.
func (ep *EP) Repeat(ctx context.Context, r Repetition, report func(*loop.Progress) (limit int)) (Event, error) {
	p, l, err := ep.newLoop(r)
	if err != nil {
		return Event{}, err
	}
	defer l.Close()
	event := Event{Number: DTOCompletion, EP: ep, Op: r.Op}
	for now, limit := new(loop.Progress), report(new(loop.Progress)); int(now.Done) < limit || now.Done < now.Started; {
		if ctx.Err() != nil {
			return event, waitError(ctx)
		}
		if now, err = p.runLoop(ctx, l, uint64(max(limit, 0))); err != nil {
			return event, err
		}
		limit = report(now)
		if len(now.Others) > 0 {
			event.Status, event.Err = statusOf(now.Others[0].Status), p.qp.Err()
			break
		}
	}
	return event, nil
}

func (ep *EP) newLoop(r Repetition) (*queuePair, loop.Loop, error) {
	if err := checkLive(ep); err != nil {
		return nil, nil, err
	}
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if r.Op != OpRead && r.Op != OpWrite || r.Flags&^More != 0 || r.Depth < 0 || r.Probe != nil && r.Depth > 0 {
		return nil, nil, ErrInvalidParameter.because("only an RDMA Read or Write can be repeated, with no flag but More, and with a depth or a probe")
	}
	request, length, err := ep.newRequest(r.Op, r.Local, r.Remote, r.Flags)
	request.Local = slices.Clone(request.Local)
	requests := []verbs.SendRequest{request}
	if err == nil && r.Probe != nil {
		request, _, err = ep.newRequest(OpRead, r.Probe, r.Remote, 0)
		request.Local = slices.Clone(request.Local)
		requests = append(requests, request)
	}
	if err != nil {
		return nil, nil, err
	}
	p := ep.pair
	switch {
	case max(r.Depth, len(requests)) > p.attr.RequestDTOs:
		return nil, nil, noMemory.because("the EP's queue holds only %d DTOs", p.attr.RequestDTOs)
	case !p.requests.idle() || !p.hasOwnRequestEVD():
		return nil, nil, ErrInvalidState.because("the EP has requests in flight, or shares its request EVD")
	}
	l, err := loop.New(p.qp, loop.Config{
		CQ: p.requests.evd.cq, Requests: requests, Depth: r.Depth, SignalEvery: loop.SignalEvery(r.Depth, length), Spin: r.Spin, TimesPosts: r.Depth == 0,
	})
	if err != nil {
		return nil, nil, ep.ia.deviceError("repeat the "+r.Op.String(), noMemory, err)
	}
	return p, l, nil
}

func (p *queuePair) hasOwnRequestEVD() bool {
	evd := p.requests.evd
	evd.mu.Lock()
	defer evd.mu.Unlock()
	return len(evd.pairs) == 1 && evd != p.receives.evd
}

// runLoop is the EVD's poller for one run, so that whoever frees the EP interrupts it, and waits.
func (p *queuePair) runLoop(ctx context.Context, l loop.Loop, limit uint64) (*loop.Progress, error) {
	evd := p.requests.evd
	w := evd.lockWaiter()
	defer w.unlock()
	switch {
	case evd.dead != nil:
		return nil, evd.dead
	case evd.polling:
		return nil, ErrInvalidState.because("the request EVD has another waiter")
	case p.closing.Load():
		return nil, epDisconnected.because("%w", verbs.ErrDisconnected)
	}
	interruptible := w.enterCQ(ctx)
	progress, err := l.Run(interruptible, limit)
	w.relock()
	evd.wakeAll()
	if err != nil && interruptible.Err() == nil {
		return nil, p.ep.ia.deviceError("repeat a DTO", noMemory, err)
	}
	return progress, nil
}
