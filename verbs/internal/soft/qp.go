package soft

import (
	"context"
	"sync"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

// MostKeepers is how many connections of a device may keep their buffers between messages. Further connections share
// buffers through pools. That costs each message some time, but an idle connection then holds no buffer.
const MostKeepers = 8

// State is how far a QP has come. It only moves forward.
type State uint8

// The states of a QP.
const (
	Idle State = iota
	Connecting
	Connected
	Ended
)

// A QP is the queues of a queue pair, to which a provider adds the transport. Apart from those
// that implement [verbs.QP], its methods are called with Mu held.
type QP struct {
	seal.Provider
	// Mu guards the transport's state too. Nothing blocks while holding it.
	Mu sync.Mutex
	PD *PD
	// DatagramMTU is set for a datagram QP that has a destination.
	DatagramMTU int

	number         uint32
	sendCQ, recvCQ *cq
	maxSGEs        int
	features       verbs.Features
	state          State
	closed         bool
	done           chan struct{}
	err            error

	sends   provider.Ring[Work]
	started int                  // how many of sends have been handed to the transport
	reads   provider.Ring[*Work] // in flight; its capacity is the ORD
	checked checkedRegion

	receives       *receiveQueue
	sharesReceives bool
	receive        Receive
	receiving      bool
}

// NewQP checks config and makes the queues that it describes. more is what the transport adds to [Features].
func (d *Device) NewQP(config verbs.QPConfig, more verbs.Features) (*QP, error) {
	pd, _ := config.PD.(*PD)
	sendCQ, _ := config.SendCQ.(*cq)
	recvCQ, _ := config.RecvCQ.(*cq)
	srq, _ := config.SRQ.(*receiveQueue)
	if pd == nil || pd.device != d || sendCQ == nil || sendCQ.device != d || recvCQ == nil || recvCQ.device != d ||
		config.SRQ != nil && (srq == nil || srq.pd != pd) {
		return nil, provider.ErrForeignParts
	}
	if err := provider.CheckQueues(config, Limits()); err != nil {
		return nil, err
	}

	q := &QP{
		PD: pd, number: d.lastQP.Add(1), sendCQ: sendCQ, recvCQ: recvCQ, maxSGEs: max(config.MaxSGEs, 1),
		done: make(chan struct{}), sends: provider.NewRing[Work](config.SendDepth),
		receives: srq, sharesReceives: srq != nil, features: Features | more,
	}
	if srq == nil {
		q.receives = newReceiveQueue(pd, config.RecvDepth, q.maxSGEs)
	}
	q.receive.Local = make([]verbs.SGE, 0, q.receives.maxSGEs)
	lists := make([]verbs.SGE, config.SendDepth*q.maxSGEs)
	for i := range q.sends.Cap() {
		q.sends.At(i).Local = lists[i*q.maxSGEs:][:0:q.maxSGEs]
	}

	if err := provider.AcquireAll(q.dependencies()); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *QP) dependencies() []*provider.Usage {
	return []*provider.Usage{&q.PD.usage, &q.sendCQ.usage, &q.recvCQ.usage, &q.receives.usage}
}

// Number implements [verbs.QP].
func (q *QP) Number() uint32 { return q.number }

// MaxInline implements [verbs.QP].
func (*QP) MaxInline() int { return 0 }

// Done implements [verbs.QP].
func (q *QP) Done() <-chan struct{} { return q.done }

// Err implements [verbs.QP].
func (q *QP) Err() error {
	select {
	case <-q.done:
		return q.err
	default:
		return nil
	}
}

// AwaitByte implements [verbs.QP]. The transport places Writes with Mu held.
func (q *QP) AwaitByte(ctx context.Context, wait verbs.ByteWait) error {
	return spin.Until(ctx, wait.NeverSleep, q.Err, func() (reached, moved bool) {
		moved = q.recvCQ.drive()
		q.Mu.Lock()
		defer q.Mu.Unlock()
		return *wait.At == wait.Want, moved
	})
}

// State returns the present state.
func (q *QP) State() State { return q.state }

// Claim reserves an idle QP for one attempt to connect or accept.
func (q *QP) Claim() error {
	if q.state != Idle {
		return provider.ErrQPUsed
	}
	q.state = Connecting
	return nil
}

// Establish makes a claimed QP connected.
func (q *QP) Establish(ord int) { q.state, q.reads = Connected, provider.NewRing[*Work](ord) }

// SendDepth is the most work that can have started.
func (q *QP) SendDepth() int { return q.sends.Cap() }

// Attach lets whoever waits on the QP's CQs drive a socket.
func (q *QP) Attach(socket *PolledSocket) {
	q.sendCQ.attach(socket)
	q.recvCQ.attach(socket)
}

// Detach undoes Attach.
func (q *QP) Detach(socket *PolledSocket) {
	q.sendCQ.detach(socket)
	q.recvCQ.detach(socket)
}

// End records why the QP ended and flushes its work. Only the first call counts.
func (q *QP) End(cause error) {
	if q.state == Ended {
		return
	}
	q.state, q.err = Ended, cause
	close(q.done) // first, so that whoever sees a flush can ask why
	q.flushSends()
	q.flushReceives()
}

// Free lets go of the objects that an ended QP depends on.
func (q *QP) Free() error {
	if q.closed {
		return provider.ErrClosed("QP")
	}
	q.closed = true
	provider.ReleaseAll(q.dependencies())
	return nil
}
