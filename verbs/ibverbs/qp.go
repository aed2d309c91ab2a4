//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A qp is not made on a connection manager's id, so that it can exist, with receives posted,
// before there is any address to connect to.
type qp struct {
	seal.Provider
	device         *device
	pd             *pd
	sendCQ, recvCQ *cq
	srq            *srq
	number         uint32
	maxInline      int
	isDatagram     bool
	port           atomic.Uint32 // once it is connecting
	// alive ends with the QP, and has the cause.
	alive context.Context
	die   context.CancelCauseFunc

	// ending is the one goroutine that the connection manager may start, when it sets peerEnded.
	ending    sync.WaitGroup
	peerEnded atomic.Bool

	// handshaking keeps Close away while a handshake call uses c. It comes before mu.
	handshaking sync.Mutex

	mu                         sync.Mutex
	c                          *C.struct_ibv_qp // nil once closed
	id                         *cmID
	accepting                  *cmID // until the handshake ends
	claimed, connected, halted bool
	sends, receives            workQueue
	// pendingCause is the cause so far of a QP that has failed and is yet to end.
	pendingCause error
	// fallbackCause is a refused post, or work that ran out of retries. It is the cause only if no other comes in time.
	fallbackCause error
	loop          *nativeLoop
	// unclaimed is what has come for a loop's receives, and no loop has counted.
	unclaimed struct{ messages, bytes uint64 }
	// local is set from Prepare on, and to is where a datagram QP sends.
	local      *localEnd
	to         destination
	timer      *time.Timer
	nudges     nudger
	ackPrompts ackPrompts
	keepalive  keepalive
	held       hold
	// lastReceive is kept only on siw.
	lastReceive time.Time
}

func (d *device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	if err := d.info.Require(verbs.Datagrams); err != nil && config.Datagram {
		return nil, err
	}
	q := &qp{device: d, isDatagram: config.Datagram}
	q.pd, _ = config.PD.(*pd)
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	q.srq, _ = config.SRQ.(*srq)
	if q.pd == nil || q.pd.device != d || q.sendCQ == nil || q.sendCQ.device != d || q.recvCQ == nil || q.recvCQ.device != d ||
		config.SRQ != nil && (q.srq == nil || q.srq.pd != q.pd) {
		return nil, provider.ErrForeignParts
	}
	if err := provider.CheckQueues(config, d.info.Limits); err != nil {
		return nil, err
	}
	if err := provider.AcquireAll(q.dependencies()); err != nil {
		return nil, err
	}
	sges := max(config.MaxSGEs, 1)
	if err := q.create(queueSizes{sends: config.SendDepth, receives: config.RecvDepth, sges: sges, inline: max(config.MaxInline, 0)}); err != nil {
		provider.ReleaseAll(q.dependencies())
		return nil, d.cannot("create a QP", err)
	}
	q.alive, q.die = context.WithCancelCause(context.Background())
	q.sends = q.pd.newWorkQueue(config.SendDepth, sges, C.sizeof_struct_ibv_send_wr)
	q.receives = q.pd.newWorkQueue(config.RecvDepth, sges, C.sizeof_struct_ibv_recv_wr)
	q.setListed(q)
	if err := context.Cause(d.alive); err != nil {
		q.end(err)
	}
	return q, nil
}

func (q *qp) dependencies() []*provider.Usage {
	used := []*provider.Usage{&q.pd.usage, &q.sendCQ.usage, &q.recvCQ.usage}
	if q.srq != nil {
		used = append(used, &q.srq.usage)
	}
	return used
}

// setListed lets events and completions find the QP or, given nil, stops them.
func (q *qp) setListed(as *qp) {
	q.sendCQ.setQP(q.number, as)
	q.recvCQ.setQP(q.number, as)
	d := q.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.qps[q.number] = as
	if as == nil {
		delete(d.qps, q.number)
	}
}

func (q *qp) Number() uint32        { return q.number }
func (q *qp) MaxInline() int        { return q.maxInline }
func (q *qp) Done() <-chan struct{} { return q.alive.Done() }
func (q *qp) Err() error            { return context.Cause(q.alive) }

// Packets has nothing to tell, since a NIC counts for a whole port.
func (*qp) Packets() (verbs.PacketCounters, bool) { return verbs.PacketCounters{}, false }
