package roce

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A qp is a queue pair and its connection. Mu guards every field. It has no goroutine: its I/O is
// done by whoever posts to it, waits on a CQ of its socket, or runs the device's reactor or its timer.
type qp struct {
	*soft.QP
	device   *device
	counters verbs.PacketCounters
	datagrams

	// These are set once, when it starts to connect. qpn is its number on the wire.
	socket *socket
	window *window
	qpn    uint32
	timer  *time.Timer

	holdsSocket, isAttached, isUnheard bool
	path                               path
	handshake
	conn *rc.Conn
	// timerDue is when the timer fires, or 0.
	timerDue time.Duration

	// spare is set only if the QP is one of the [soft.MostKeepers]. unsent is then spare or nil.
	unsent, spare           *sendBatch
	keepsBatch              bool
	held                    int // of the window
	awaitsWindow, inBacklog bool
	hasGSO                  bool
	// heardAt is when the peer's last packet arrived.
	heardAt time.Duration
	// sendFailure is why the kernel refused part of the last sendBatch, if it did.
	sendFailure syscall.Errno
}

func (d *device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	queues, err := d.NewQP(config, features)
	if err != nil {
		return nil, err
	}
	return &qp{QP: queues, device: d, datagrams: datagrams{isDatagram: config.Datagram, qkey: provider.ResolvedQKey}}, nil
}

// Unacknowledged is always 0, since work completes only when the peer has acknowledged it.
func (*qp) Unacknowledged() int { return 0 }

func (q *qp) Packets() (verbs.PacketCounters, bool) {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	return q.counters, true
}

// lockQP returns the QP with that number on the wire, locked, or nil.
func (d *device) lockQP(qpn uint32) *qp {
	d.mu.Lock()
	q := d.qps[qpn]
	d.mu.Unlock()
	if q != nil {
		q.Mu.Lock()
	}
	return q
}

// unlock also passes on any of the window that has come free.
func (q *qp) unlock() {
	w := q.window
	q.Mu.Unlock()
	if w != nil {
		w.serve()
	}
}

// recoverAndUnlock is the deferred unlock of a goroutine that is not the QP's owner.
func (q *qp) recoverAndUnlock() {
	if cause := recover(); cause != nil {
		provider.Fail(q.fail, errno.Panicked(cause))
	}
	q.unlock()
}

// join puts the QP on a socket, under a number that an outsider cannot guess.
func (q *qp) join(s *socket) {
	d := q.device
	q.socket, q.holdsSocket, q.connected = s, true, make(chan struct{})
	q.timer = time.AfterFunc(time.Hour, q.onTimer)

	d.mu.Lock()
	defer d.mu.Unlock()
	for !isQPN(q.qpn) || d.qps[q.qpn] != nil {
		q.qpn = uint32(soft.Unpredictable() >> 40)
	}
	d.qps[q.qpn] = q
	q.keepsBatch = len(d.qps) <= soft.MostKeepers
}

// setPath follows join.
func (q *qp) setPath(p path) {
	q.hasGSO = q.socket.hasGSO
	p.gso = q.hasGSO && (p.remote.Is6() || p.staysOnMachine()) // where no NIC numbers the packets
	q.device.mu.Lock()
	q.path, q.window = p, q.socket.joinWindow(p)
	q.device.mu.Unlock()
	q.window.reopenOffers()
}

// attach lets the waiters on the QP's CQs read its socket.
func (q *qp) attach() {
	if !q.isAttached {
		q.isAttached = true
		q.setUnheard(true)
		q.Attach(q.socket.polled)
	}
}

func isQPN(n uint32) bool { return n > wire.ManagerQPN && n < 1<<24-1 }

// leave undoes join, but for the hold on the socket.
func (q *qp) leave() {
	d := q.device
	q.timer.Stop()
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.qps, q.qpn)
	if q.window != nil {
		q.socket.leaveWindow(q.path)
	}
	if q.request != nil {
		d.retire(q.request)
	}
}

// setTimer has onTimer called by then. The timer is left alone if it will fire sooner, as it nearly always will.
func (q *qp) setTimer(due time.Duration) {
	if q.timerDue == 0 || due < q.timerDue {
		q.timerDue = due
		q.timer.Reset(due - q.device.now())
	}
}

func (q *qp) onTimer() {
	// On a busy machine the answer may be waiting in the socket.
	const mostReads = 64
	for i := 0; i < mostReads && q.socket.polled.Progress(); i++ {
		continue
	}

	q.Mu.Lock()
	defer q.recoverAndUnlock()
	q.timerDue = 0
	switch q.phase {
	case established:
		if q.conn != nil {
			q.conn.Expire(q.device.now())
		}
		q.transmit(false)
	case requestSent, replySent, disconnectSent:
		q.repeatIfDue()
	case idle, prepared, closed:
	}
}

// explain adds to a timeout what this machine knows of it.
func (q *qp) explain(err error) error {
	if q.sendFailure != 0 && errors.Is(err, unix.ETIMEDOUT) {
		return fmt.Errorf("%w; this machine refused to send the last: %s", err, q.sendFailure.Error())
	}
	return err
}
