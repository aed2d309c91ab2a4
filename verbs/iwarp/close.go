package iwarp

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// lingerLimit is how long an ended QP waits for the peer to close too. Closing a socket that has
// unread bytes resets the connection, which can lose a last Send or a Terminate.
const lingerLimit = 500 * time.Millisecond

// finGap is how long a FIN to another host waits for the peer's own. siw fails a Send that has
// arrived, if the FIN comes back before its transmit routine has returned.
const finGap = 50 * time.Millisecond

// closing is the state of a socket whose QP has ended.
type closing struct {
	farewell []byte // still to write
	linger   *time.Timer
	// finHeld is set until the finGap has passed.
	finHeld *time.Timer
	remote  bool
	closed  chan struct{}
}

func (q *qp) Disconnect() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.end(verbs.ErrDisconnected, nil)
}

func (q *qp) Close() error {
	q.Mu.Lock()
	q.end(verbs.ErrDisconnected, nil)
	err := q.Free()
	q.Mu.Unlock()
	if err == nil && q.watch != nil {
		<-q.closing.closed
		q.watch.Release()
	}
	return err
}

// terminate ends the QP and tells the peer why.
func (q *qp) terminate(cause error, message wire.Terminate) {
	// A Terminate can only follow a whole FPDU, and the flush is about to free the memory of the
	// batch. So the rest of the batch is copied.
	var farewell []byte
	if b := q.tx.batch; b != nil {
		q.PD.Hold()
		defer q.PD.Release()
		if !q.loansStand(b) {
			q.end(cause, nil)
			return
		}
		for _, iovec := range b.unwritten() {
			farewell = append(farewell, bytesOf(iovec)...)
		}
	}
	q.end(cause, append(farewell, terminateFrame(message, q.crc)...))
}

func terminateFrame(message wire.Terminate, crc bool) []byte {
	return wire.AppendFrame(nil, wire.Header{Opcode: wire.OpTerminate, Last: true, MSN: 1}, message.Append(nil), crc)
}

// end flushes the QP and starts to close its socket. Only the first call counts.
func (q *qp) end(cause error, farewell []byte) {
	before := q.State()
	q.End(cause)
	if before == soft.Connecting && q.cancelConnect != nil {
		q.cancelConnect(cause)
	}
	if before != soft.Connected {
		return
	}
	q.closing.linger = q.afterFunc(lingerLimit, q.closeSocket) // first, for Close waits on it whatever follows
	q.opening.stopTimer()
	if q.tx.batch != nil {
		q.tx.batch.release()
		q.tx.batch = nil
	}
	q.Detach(q.watch)
	q.watch.GiveBack()
	q.watch.WantWrite(len(farewell) > 0)
	q.closing.farewell = farewell
	if q.closing.remote && errors.Is(cause, verbs.ErrDisconnected) {
		q.closing.finHeld = q.afterFunc(finGap, func() {
			q.closing.finHeld = nil
			q.drain()
		})
	}
	q.drain()
}

// drain writes the farewell and a FIN, and discards what comes in until the peer's FIN.
func (q *qp) drain() {
	c := &q.closing
	if c.linger == nil {
		return
	}
	if len(c.farewell) > 0 {
		iovecs := [...]unix.Iovec{iovecOf(c.farewell)}
		if n, code := q.socket.gather(iovecs[:], 0); code == 0 {
			c.farewell = c.farewell[n:]
		}
	}
	if len(c.farewell) == 0 && c.finHeld == nil {
		_ = unix.Shutdown(int(q.socket), unix.SHUT_WR) // the read finds any fault
		q.watch.WantWrite(false)
	}
	discard, _ := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(discard)
	if n, code := q.socket.receive(discard[:]); n == 0 || code != 0 && !wouldBlock(code) {
		q.closeSocket()
	}
}

func (q *qp) closeSocket() {
	c := &q.closing
	if c.linger == nil {
		return
	}
	c.linger.Stop()
	if c.finHeld != nil {
		c.finHeld.Stop()
	}
	c.linger, c.farewell = nil, nil
	q.watch.Stop()
	_ = unix.Close(int(q.socket))
	close(c.closed)
}
