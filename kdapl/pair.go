package kdapl

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"github.com/krpingd/krpingd/verbs"
)

// The ID of a work request has its queue in the bits below a loop's, since a failed completion has no opcode.
// Below is its sequence number there, or its slot in the SRQ.
const (
	idRequest uint64 = iota << 61
	idReceive
	idShared
	idNumber = idReceive - 1
)

// A queuePair is a QP, with a record of each DTO that is posted to it. The EP's lock guards posting.
type queuePair struct {
	ep                 *EP
	pz                 *PZ
	srq                *SRQ
	attr               EPAttr
	qp                 verbs.QP
	requests, receives workQueue

	// unsignaledLast says that no completion will tell when the last request is done.
	unsignaledLast bool
	// closing keeps Repeat from the QP.
	closing atomic.Bool
	// early has the receives that were posted before any connection, for Modify to post again.
	early []earlyReceive

	list    []verbs.SGE
	request [1]verbs.SendRequest
	receive [1]verbs.RecvRequest
}

type earlyReceive struct {
	local  []Segment
	cookie uint64
}

// A workQueue is guarded by the lock of its EVD.
type workQueue struct {
	evd     *EVD
	records fifo[record]
	// oldest is the sequence number of the first record.
	oldest uint64
}

type record struct {
	cookie  uint64
	op      Op
	length  int
	binding *binding
	// suppressed work gives no event if it succeeds, and a marker none at all.
	suppressed, marker bool
}

// marker is a request that does nothing, and completes after those before it.
func marker() verbs.SendRequest {
	return verbs.SendRequest{Op: verbs.OpWrite, Remote: verbs.Remote{Key: 1}}
}

// newPair returns nil if there is no PZ.
func (ep *EP) newPair(config EPConfig) (_ *queuePair, err error) {
	if config.PZ == nil {
		return nil, nil
	}
	ia, attr := ep.ia, *config.Attr
	p := &queuePair{ep: ep, pz: config.PZ, srq: config.SRQ, attr: attr}
	defer func() {
		if err != nil {
			_ = p.closePrivateEVDs() // they have done nothing
		}
	}()
	if err := p.requests.open(ia, config.RequestEVD, attr.RequestDTOs); err != nil {
		return nil, err
	}
	if err := p.receives.open(ia, config.RecvEVD, attr.RecvDTOs); err != nil {
		return nil, err
	}
	qpConfig := verbs.QPConfig{
		PD: config.PZ.pd, SendCQ: p.requests.evd.cq, RecvCQ: p.receives.evd.cq,
		SendDepth: attr.RequestDTOs + 1, RecvDepth: attr.RecvDTOs, MaxSGEs: attr.Segments, MaxInline: attr.Inline,
	}
	if p.srq != nil {
		qpConfig.SRQ, qpConfig.RecvDepth = p.srq.queue, 0
	}
	if p.qp, err = ia.device.CreateQP(qpConfig); err != nil {
		return nil, ia.deviceError("create an EP", noEP, err)
	}
	ia.trace.printf("kDAPL: created qp_hndl = %v, qpn = %x", at(p), p.qp.Number())
	p.eachQueue(func(q *workQueue) { q.evd.pairs[p.qp.Number()] = p })
	return p, nil
}

func (q *workQueue) open(ia *IA, evd *EVD, depth int) error {
	if evd == nil {
		evd = &EVD{discards: true}
		if err := evd.open(ia, depth, EVDDTO); err != nil {
			return err
		}
	}
	q.evd = evd
	return nil
}

// eachQueue calls act for each queue, with its EVD locked.
func (p *queuePair) eachQueue(act func(*workQueue)) {
	for _, q := range [...]*workQueue{&p.requests, &p.receives} {
		q.evd.mu.Lock()
		act(q)
		q.evd.mu.Unlock()
	}
}

// add records work that is about to be posted, and returns its sequence number.
func (q *workQueue) add(r record, depth int) (uint64, error) {
	q.evd.mu.Lock()
	defer q.evd.mu.Unlock()
	if q.records.len() >= depth && q.evd.discards {
		q.evd.collect()
	}
	if q.records.len() >= depth {
		return 0, noMemory.because("the EP's queue is full, with %d DTOs whose events have not been taken", q.records.len())
	}
	q.records.push(r)
	return q.oldest + uint64(q.records.len()) - 1, nil
}

func (q *workQueue) withdraw() {
	q.evd.mu.Lock()
	defer q.evd.mu.Unlock()
	q.records.unpush()
}

func (q *workQueue) idle() bool {
	q.evd.mu.Lock()
	defer q.evd.mu.Unlock()
	q.evd.collect()
	return q.records.len() == 0
}

func (p *queuePair) postRequest(request verbs.SendRequest, r record) error {
	depth := p.attr.RequestDTOs
	if r.marker {
		depth++
	}
	number, err := p.requests.add(r, depth)
	if err != nil {
		return err
	}
	p.request[0], p.request[0].ID = request, idRequest|number
	if _, err := p.qp.PostSend(p.request[:]); err != nil {
		p.requests.withdraw()
		return p.ep.ia.deviceError("take the "+request.Op.String(), noMemory, err)
	}
	p.unsignaledLast = request.Flags&verbs.Unsignaled != 0
	return nil
}

func (p *queuePair) postReceive(local []Segment, cookie uint64, early bool) (err error) {
	if p.srq != nil {
		return srqInUse.because("the EP takes its receives from an SRQ")
	}
	if p.list, _, err = p.pz.gather(p.list[:0], OpRecv, local, p.attr.Segments); err != nil {
		return err
	}
	number, err := p.receives.add(record{cookie: cookie, op: OpRecv}, p.attr.RecvDTOs)
	if err != nil {
		return err
	}
	p.receive[0] = verbs.RecvRequest{ID: idReceive | number, Local: p.list}
	if _, err := p.qp.PostRecv(p.receive[:]); err != nil {
		p.receives.withdraw()
		return p.ep.ia.deviceError("take the receive", noMemory, err)
	}
	if early {
		p.early = append(p.early, earlyReceive{local: slices.Clone(local), cookie: cookie})
	}
	return nil
}

// complete turns a completion into its event, and reports whether the program is to see that.
func (p *queuePair) complete(c *verbs.Completion) (Event, bool) {
	var r record
	if number := c.ID & idNumber; c.ID&^idNumber == idShared {
		r = record{cookie: p.srq.complete(int(number)), op: OpRecv}
	} else {
		q := &p.requests
		if c.ID&^idNumber == idReceive {
			q = &p.receives
		}
		for ; q.oldest <= number && q.records.len() > 0; q.oldest++ { // any before it were suppressed
			r = q.records.pop()
		}
	}
	event := Event{Number: DTOCompletion, EP: p.ep, Cookie: r.cookie, Status: statusOf(c.Status), Op: r.op}
	worked := event.Status == DTOSuccess
	switch {
	case !worked:
		event.Err = p.qp.Err()
	case r.op == OpRecv:
		event.Length, event.HasImmediate, event.Immediate = c.Length, c.HasImmediate, c.Immediate
	default:
		event.Length = r.length
	}
	if r.binding != nil {
		event.Number, event.RMR = RMRBindCompletion, r.binding.rmr
		r.binding.completed = true
		r.binding.resolve(worked)
	}
	return event, !r.marker && (!r.suppressed || !worked)
}

// awaitRequests returns once every request has completed, or there is no point in waiting.
func (p *queuePair) awaitRequests(ctx context.Context) {
	q := &p.requests
	w := q.evd.lockWaiter()
	defer w.unlock()
	_ = w.await(ctx, func() bool { return q.records.len() == 0 })
}

// handReceivesTo posts again the receives of a pair that never tried to connect. Either may be nil.
func (p *queuePair) handReceivesTo(fresh *queuePair) error {
	if p == nil || len(p.early) == 0 {
		return nil
	}
	if fresh == nil {
		return ErrInvalidState.because("the EP has receives posted, so it needs its PZ")
	}
	for _, r := range p.early {
		if err := fresh.postReceive(r.local, r.cookie, true); err != nil {
			fresh.detachEVDs()
			return ErrInvalidState.because("the EP has receives posted that the new config cannot take: %v", err)
		}
	}
	p.detachEVDs()
	return nil
}

// detachEVDs keeps the pair's completions from becoming events.
func (p *queuePair) detachEVDs() {
	p.eachQueue(func(q *workQueue) { delete(q.evd.pairs, p.qp.Number()) })
}

// close leaves the flushed DTOs on their EVDs. It may wait for the peer.
func (p *queuePair) close() error {
	p.closing.Store(true)
	p.qp.Disconnect()
	p.eachQueue(func(q *workQueue) {
		q.evd.collect()
		owed := func(r record) bool { return !r.suppressed && !r.marker }
		if slices.ContainsFunc(q.records.all(), owed) && q.evd.pairs[p.qp.Number()] == p {
			q.evd.loseCompletions()
		}
	})
	p.detachEVDs()
	return cmp.Or(p.ep.ia.closed(kindEP, p.qp.Close()), p.closePrivateEVDs())
}

func (p *queuePair) closePrivateEVDs() (err error) {
	for _, evd := range [...]*EVD{p.requests.evd, p.receives.evd} {
		if evd != nil && evd.discards {
			err = cmp.Or(err, evd.close())
		}
	}
	return err
}
