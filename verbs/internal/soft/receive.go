package soft

import (
	"errors"
	"sync"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A Receive is a posted receive.
type Receive struct {
	verbs.RecvRequest
	// Capacity is the total length of its memory.
	Capacity int
	// Status is how it completes if the QP ends while it is in use.
	Status verbs.Status
}

// A receiveQueue serves one QP or, as an SRQ, many.
type receiveQueue struct {
	seal.Provider
	pd      *PD
	usage   provider.Usage
	maxSGEs int

	mu     sync.Mutex
	closed bool
	ring   provider.Ring[Receive]
}

func newReceiveQueue(pd *PD, depth, sges int) *receiveQueue {
	queue := &receiveQueue{pd: pd, maxSGEs: sges, ring: provider.NewRing[Receive](depth)}
	lists := make([]verbs.SGE, depth*sges)
	for i := range queue.ring.Cap() {
		queue.ring.At(i).Local = lists[i*sges:][:0:sges]
	}
	return queue
}

// CreateSRQ implements [verbs.PD].
func (pd *PD) CreateSRQ(depth, sges int) (verbs.SRQ, error) {
	if err := errors.Join(
		provider.CheckRange("SRQ depth", depth, 1, maxQueueDepth),
		provider.CheckRange("SGE count", sges, 1, MaxSGEs),
	); err != nil {
		return nil, err
	}
	if err := pd.usage.Acquire("PD"); err != nil {
		return nil, err
	}
	return newReceiveQueue(pd, depth, sges), nil
}

func (r *receiveQueue) PostRecv(requests []verbs.RecvRequest) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, request := range requests {
		capacity, err := provider.Measure(request.Local, r.maxSGEs, maxMessageSize)
		switch {
		case err != nil:
			return i, err
		case r.closed:
			return i, provider.ErrClosed("SRQ")
		case r.ring.Full():
			return i, provider.ErrRecvQueueFull
		}
		slot := r.ring.Push()
		slot.ID, slot.Local, slot.Capacity = request.ID, append(slot.Local[:0], request.Local...), capacity
	}
	return len(requests), nil
}

// take copies the oldest receive out, because an SRQ may reuse its slot at once.
func (r *receiveQueue) take(into *Receive) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ring.Len() == 0 {
		return false
	}
	oldest := r.ring.Pop()
	into.ID, into.Local = oldest.ID, append(into.Local[:0], oldest.Local...)
	into.Capacity, into.Status = oldest.Capacity, verbs.Flushed
	return true
}

func (r *receiveQueue) Grow(depth int) error {
	if err := provider.CheckRange("SRQ depth", depth, 1, maxQueueDepth); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return provider.ErrClosed("SRQ")
	}
	r.ring.Grow(depth)
	return nil
}

func (r *receiveQueue) Close() error {
	if err := r.usage.Close("SRQ"); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.pd.usage.Release()
	return nil
}

// PostRecv implements [verbs.QP].
func (q *QP) PostRecv(requests []verbs.RecvRequest) (int, error) {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	switch {
	case q.closed:
		return 0, provider.ErrClosed("QP")
	case q.sharesReceives:
		return 0, provider.ErrUsesSRQ
	}
	posted, err := q.receives.PostRecv(requests)
	if q.state == Ended {
		q.flushReceives()
	}
	return posted, err
}

// CurrentReceive returns the receive for the Send that is arriving, or nil if none is posted.
func (q *QP) CurrentReceive() *Receive {
	if !q.receiving && !q.receives.take(&q.receive) {
		return nil
	}
	q.receiving = true
	return &q.receive
}

// FinishReceive completes the current receive with what the message brought.
func (q *QP) FinishReceive(c verbs.Completion) {
	q.receiving, c.ID, c.QP, c.Op = false, q.receive.ID, q.number, verbs.OpRecv
	q.recvCQ.push(c)
}

func (q *QP) flushReceives() {
	for q.receiving || !q.sharesReceives && q.receives.take(&q.receive) {
		q.receiving = false
		q.recvCQ.push(verbs.Completion{ID: q.receive.ID, QP: q.number, Op: verbs.OpRecv, Status: q.receive.Status})
	}
}
