package iwarp

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// lingerLimit is how long an ended QP waits for the peer to close too. Closing a socket that has
// unread bytes resets the connection, which can lose a last Send or a Terminate.
const lingerLimit = 500 * time.Millisecond

// closing is the state of a socket whose QP has ended.
type closing struct {
	pendingTerminate []byte // still to write
	linger           *time.Timer
	// finHeld is set while a FIN to another host waits for the peer's own.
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
	if err == nil && q.polled != nil {
		<-q.closing.closed
		q.polled.Release()
	}
	return err
}

// terminate ends the QP and tells the peer why.
func (q *qp) terminate(cause error, message wire.Terminate) {
	// A Terminate can only follow a whole FPDU, and the flush is about to free the memory of the
	// batch. So the rest of the batch is copied.
	var pendingTerminate []byte
	if b := q.tx.batch; b != nil {
		q.PD.Hold()
		defer q.PD.Release()
		if !q.refsValid(b) {
			q.end(cause, nil)
			return
		}
		for _, iovec := range b.unwritten() {
			pendingTerminate = append(pendingTerminate, bytesOf(iovec)...)
		}
	}
	q.end(cause, append(pendingTerminate, terminateFrame(message, q.crc)...))
}

func terminateFrame(message wire.Terminate, crc bool) []byte {
	return wire.AppendFrame(nil, wire.Header{Opcode: wire.OpTerminate, Last: true, MSN: 1}, message.Append(nil), crc)
}

// end flushes the QP and starts to close its socket. Only the first call counts.
func (q *qp) end(cause error, pendingTerminate []byte) {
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
		q.closeBatch()
	}
	q.tx.spare = nil // It still points to the connection's memory, so it does not go back to the pool.
	q.Detach(q.polled)
	q.polled.GiveBack()
	q.polled.WantWrite(len(pendingTerminate) > 0)
	q.closing.pendingTerminate = pendingTerminate
	if q.closing.remote && errors.Is(cause, verbs.ErrDisconnected) {
		q.closing.finHeld = q.afterFunc(provider.SiwFINGap, func() {
			q.closing.finHeld = nil
			q.drain()
		})
	}
	q.drain()
}

// drain writes any Terminate and a FIN, and discards what comes in until the peer's FIN.
func (q *qp) drain() {
	c := &q.closing
	if c.linger == nil {
		return
	}
	if len(c.pendingTerminate) > 0 {
		iovecs := [...]unix.Iovec{iovecOf(c.pendingTerminate)}
		if n, code := q.socket.gather(iovecs[:], 0); code == 0 {
			c.pendingTerminate = c.pendingTerminate[n:]
		}
	}
	if len(c.pendingTerminate) == 0 && c.finHeld == nil {
		_ = unix.Shutdown(int(q.socket), unix.SHUT_WR) // the read finds any fault
		q.polled.WantWrite(false)
	}
	if n, code := q.socket.discard(); n == 0 || code != 0 && !wouldBlock(code) {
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
	c.linger, c.pendingTerminate = nil, nil
	q.polled.Stop()
	_ = unix.Close(int(q.socket))
	close(c.closed)
}
