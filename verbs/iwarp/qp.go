package iwarp

import (
	"context"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
)

// A qp is a queue pair and its TCP connection. Mu guards every field. It has no goroutine: its
// I/O is done by whoever posts to it, waits on its CQs, or runs the device's reactor.
type qp struct {
	*soft.QP
	device *device
	// cancelConnect interrupts a Connect that is under way.
	cancelConnect context.CancelCauseFunc
	// holdsPD lets the PD be released after a panic, where a deferred call would slow every message.
	holdsPD bool

	// The rest is set once the QP is connected.
	socket socket
	polled *soft.PolledSocket
	crc    bool
	// keepsBuffers is set if the QP is one of the [soft.MostKeepers].
	keepsBuffers bool
	opening      opening
	tx           transmitter
	rx           receiver
	closing      closing
}

func (d *device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	if config.Datagram {
		return nil, d.Info().Require(verbs.Datagrams)
	}
	queues, err := d.NewQP(config, 0)
	if err != nil {
		return nil, err
	}
	return &qp{QP: queues, device: d}, nil
}

func (q *qp) Prepare(verbs.LocalPath) (verbs.QPAddress, error) {
	return verbs.QPAddress{}, q.device.Info().Require(verbs.ManualConnect)
}

func (q *qp) ConnectTo(verbs.QPAddress, verbs.ConnParams) (verbs.ConnInfo, error) {
	return verbs.ConnInfo{}, q.device.Info().Require(verbs.ManualConnect)
}

func (q *qp) claim(cancelConnect context.CancelCauseFunc) error {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if err := q.Claim(); err != nil {
		return err
	}
	q.cancelConnect = cancelConnect
	return nil
}

// abandon ends a claimed QP that did not get its connection, and returns cause.
func (q *qp) abandon(cause error) error {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.End(cause)
	return cause
}

// establish takes over a connection whose handshake is done.
func (q *qp) establish(conn *net.TCPConn, t negotiated) (verbs.ConnInfo, error) {
	t.Local, t.Remote = inet.AddrPortOf(conn.LocalAddr()), inet.AddrPortOf(conn.RemoteAddr())
	s, err := detach(conn)
	if err != nil {
		return verbs.ConnInfo{}, q.abandon(fmt.Errorf("cannot take over the socket: %w", err))
	}
	t.Path = verbs.Path{Port: 1, SourcePort: t.Local.Port()}
	t.Path.TOS, t.Path.HasTOS = s.tos(t.Remote.Addr())

	q.Mu.Lock()
	defer q.unlock()
	if err = q.Err(); err == nil {
		q.polled, err = q.device.Reactor.Add(int(s), &q.Mu, q.progress, q.fail)
	}
	if err != nil {
		_ = unix.Close(int(s))
		q.End(err)
		return verbs.ConnInfo{}, err
	}
	s.limitUnsent(q.device.Reactor.Sockets())
	q.socket, q.crc, q.keepsBuffers = s, t.CRC, q.device.Reactor.Sockets() <= soft.MostKeepers
	q.tx, q.closing = newTransmitter(s.mss(), t.IRD), closing{closed: make(chan struct{}), remote: !t.Remote.Addr().IsLoopback()}
	q.Establish(t.ORD)
	q.Attach(q.polled)
	q.open(t)
	return t.ConnInfo, nil
}

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	q.Mu.Lock()
	defer q.unlock()
	posted, err := q.Enqueue(requests)
	q.tx.ackPrompts = 0
	if !q.tx.socketFull {
		q.transmit()
	}
	return posted, err
}

func (q *qp) Unacknowledged() int {
	q.Mu.Lock()
	defer q.unlock()
	if !q.connected() || q.opening.held {
		return 0
	}
	tx := &q.tx
	queued := max(q.socket.queued(unix.SIOCOUTQ)-tx.ackPrompts*provider.EmptyWriteLen, 0)
	if queued > 0 && tx.ackPrompts < provider.AckPrompts && !tx.socketFull && q.socket.queued(unix.SIOCOUTQNSD) == 0 {
		tx.emptyWriteDue = true
		tx.ackPrompts++
		q.transmit()
	}
	return queued
}

// Packets has nothing to tell, since TCP keeps its own.
func (*qp) Packets() (verbs.PacketCounters, bool) { return verbs.PacketCounters{}, false }

func (q *qp) connected() bool { return q.State() == soft.Connected }

// progress does the I/O that it can without blocking, and reports whether any bytes moved.
func (q *qp) progress() bool {
	if !q.connected() {
		q.drain()
		return false
	}
	received := q.receive()
	if !q.tx.socketFull && (!received || q.tx.batch == nil && !q.mayHaveMessage()) {
		return received // Whoever has posted work has also transmitted it.
	}
	return q.transmit() || received
}

func (q *qp) holdPD() {
	q.PD.Hold()
	q.holdsPD = true
}

// releasePD undoes holdPD, if that is still to do.
func (q *qp) releasePD() {
	if q.holdsPD {
		q.holdsPD = false
		q.PD.Release()
	}
}

// unlock is deferred by a caller that may transmit.
func (q *qp) unlock() {
	q.releasePD()
	q.Mu.Unlock()
}

// afterFunc calls act after delay, with the lock held.
func (q *qp) afterFunc(delay time.Duration, act func()) *time.Timer {
	return time.AfterFunc(delay, func() {
		q.Mu.Lock()
		defer q.unlock()
		defer provider.Recover(q.fail)
		act()
	})
}

// fail ends the QP after a panic. The socket does not linger, since that could panic again and again.
func (q *qp) fail(cause error) {
	q.releasePD()
	defer q.closeSocket()
	q.end(cause, nil)
}
