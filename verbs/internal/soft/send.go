package soft

// The life of send queue work:
//
//  1. Enqueue copies it into the ring.
//  2. StartNext checks its keys. It carries out key changes itself, and hands the rest to the
//     transport, holding back what a fence or the ORD says must wait.
//  3. The transport calls Finish or FinishRead.
//  4. Retire completes finished work in the order posted.

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// Work is a posted send request.
type Work struct {
	verbs.SendRequest
	// Length is the total length of its memory.
	Length int
	// Sink is the name of a Read's first local byte.
	Sink verbs.Remote
	// Status is how it completes if the QP ends first.
	Status verbs.Status

	finished bool
}

// HasResponse reports whether the peer answers the work with data, as it does a Read.
func (w *Work) HasResponse() bool { return provider.Op(w.Op).HasResponse }

// Enqueue is [verbs.QP.PostSend] up to the point of transmitting.
func (q *QP) Enqueue(requests []verbs.SendRequest) (int, error) {
	switch {
	case q.closed:
		return 0, provider.ErrClosed("QP")
	case q.state < Connected:
		return 0, provider.ErrNotConnected
	}
	for i := range requests {
		request := &requests[i]
		length, err := q.checkRequest(request)
		if err != nil {
			return i, err
		}
		work := q.sends.Push()
		list := work.Local[:len(request.Local)]
		for i := range list { // which for so few is quicker than copy
			list[i] = request.Local[i]
		}
		work.SendRequest, work.Local = *request, list
		work.Length, work.Sink, work.Status, work.finished = length, verbs.Remote{}, verbs.Flushed, false
		if q.state == Ended {
			q.flushSends()
		}
	}
	return len(requests), nil
}

func (q *QP) checkRequest(request *verbs.SendRequest) (int, error) {
	if err := provider.CheckShape(request); err != nil {
		return 0, err
	}
	length, err := provider.Measure(request.Local, q.maxSGEs, maxMessageSize)
	if q.DatagramMTU > 0 && err == nil {
		if err := provider.CheckDatagram(request.Op, length, q.DatagramMTU); err != nil {
			return 0, err
		}
	}
	switch op := provider.Op(request.Op); {
	case !q.features.Has(op.Needs):
		return 0, errno.Errorf(unix.EOPNOTSUPP, "the device lacks %v", op.Needs&^q.features)
	case op.HasResponse && q.state == Connected && q.reads.Cap() == 0:
		return 0, errno.New(unix.EINVAL, "the peer serves no RDMA Reads: its IRD is 0")
	case q.sends.Full():
		return 0, provider.ErrSendQueueFull
	}
	return length, err
}

// StartNext returns the next work to transmit, or nil if none may start now. After an error the
// transport must end the QP.
func (q *QP) StartNext() (*Work, error) {
	for q.started < q.sends.Len() {
		work := q.sends.At(q.started)
		op := provider.Op(work.Op)
		if work.Flags&verbs.Fence != 0 && q.reads.Len() > 0 || op.HasResponse && q.reads.Full() {
			break
		}
		if op.IsTransfer {
			if !q.checked.admits(work, op.LocalAccess, q.PD) {
				if key, denial := q.checkKeys(work, op.LocalAccess); denial != Allowed {
					return nil, q.refuse(work, verbs.LocalProtectionError, key, denial)
				}
			}
			if op.HasResponse {
				*q.reads.Push() = work
			}
			q.started++
			return work, nil
		}
		if denial := q.changeKey(&work.SendRequest); denial != Allowed {
			return nil, q.refuse(work, verbs.BindError, work.Remote.Key, denial)
		}
		q.started++
		work.Finish()
		q.Retire()
	}
	return nil, nil
}

// HasUnstarted reports whether there is work that [QP.StartNext] has not yet returned.
func (q *QP) HasUnstarted() bool { return q.started < q.sends.Len() }

// checkKeys checks the local memory of work, and sets its Sink. It returns the first key that is at fault.
func (q *QP) checkKeys(work *Work, need verbs.Access) (verbs.Key, Denial) {
	q.PD.Hold()
	defer q.PD.Release()
	for i, sge := range work.Local {
		addr, denial := q.PD.CheckLocal(sge, need)
		if denial != Allowed {
			return sge.Key, denial
		}
		if i == 0 {
			work.Sink = verbs.Remote{Addr: addr, Key: sge.Key}
		}
	}
	if r := q.PD.lookup(work.Sink.Key); r != nil && r.kind != kindWindow {
		q.checked = checkedRegion{grant: r.grant, revocations: q.PD.revocations.Load()}
	}
	return 0, Allowed
}

// A checkedRegion is a copy of the region that the QP has checked last. It stays true until any key of the PD is revoked.
// A test that repeats one request therefore takes the PD's lock for only the first.
type checkedRegion struct {
	grant
	revocations uint64
}

// admits is a quicker [QP.checkKeys]. A false result proves nothing.
func (c *checkedRegion) admits(work *Work, need verbs.Access, pd *PD) bool {
	if len(work.Local) != 1 {
		return false
	}
	sge := &work.Local[0]
	if sge.Key == localDMAKey {
		work.Sink.Key = localDMAKey
		return true
	}
	offset, isInside := c.offsetOf(sge.Bytes)
	work.Sink = verbs.Remote{Addr: c.addr + offset, Key: sge.Key}
	return isInside && c.valid && sge.Key == c.key && c.access&need == need && c.revocations == pd.revocations.Load()
}

// refuse fails work, but only once the good work ahead of it has completed.
func (q *QP) refuse(work *Work, status verbs.Status, key verbs.Key, denial Denial) error {
	if q.started > 0 {
		return nil
	}
	return work.Fail(status, key, denial)
}

// Fail gives work a status and returns the cause with which to end the QP.
func (w *Work) Fail(status verbs.Status, key verbs.Key, denial Denial) error {
	w.Status = status
	return errno.Errorf(unix.EPROTO, "%v: %v: key %#x %v", w.Op, status, key, denial)
}

// Finish records that work other than a Read is done. A call of [QP.Retire] must follow.
func (w *Work) Finish() { w.finished = true }

// OldestRead returns the Read whose response is due, or nil.
func (q *QP) OldestRead() *Work {
	if q.reads.Len() == 0 {
		return nil
	}
	return *q.reads.At(0)
}

// FindRead returns the oldest Read in flight that has this source and length, or nil.
func (q *QP) FindRead(source verbs.Remote, length int) *Work {
	for i := range q.reads.Len() {
		if read := *q.reads.At(i); read.Remote == source && read.Length == length {
			return read
		}
	}
	return nil
}

// FinishRead records that the oldest Read has all its data. After an error the transport must
// end the QP.
func (q *QP) FinishRead() error {
	work := *q.reads.Pop()
	if work.Op == verbs.OpReadInvalidate {
		if denial := q.invalidate(work.Sink.Key, false); denial != Allowed {
			return work.Fail(verbs.BindError, work.Sink.Key, denial)
		}
	}
	work.Finish()
	q.Retire()
	return nil
}

// Retire completes the work that is finished, in the order posted.
func (q *QP) Retire() {
	q.sendCQ.mu.Lock()
	defer q.sendCQ.mu.Unlock()
	for q.started > 0 && q.sends.At(0).finished {
		work := q.sends.Pop()
		q.started--
		if work.Flags&verbs.Unsignaled == 0 {
			q.sendCQ.add(verbs.Completion{ID: work.ID, QP: q.number, Op: work.Op, Length: work.Length})
		}
	}
	q.sendCQ.wakeOne()
}

func (q *QP) flushSends() {
	for q.sends.Len() > 0 {
		work := q.sends.Pop()
		q.sendCQ.push(verbs.Completion{ID: work.ID, QP: q.number, Op: work.Op, Status: work.Status})
	}
	q.started, q.reads = 0, provider.Ring[*Work]{}
}
