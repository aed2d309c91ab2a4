package iwarp

// Inbound flow:
//
//  1. receive runs when the socket may have bytes.
//  2. read takes them into a buffer or, in a large payload, straight into their place.
//  3. parse steps through the FPDUs, wherever TCP has cut them.
//  4. place.go checks each header, says where its payload goes, and completes the message.
//     control.go takes Read Requests and Terminates. small.go has a short cut for small messages.

import (
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

const (
	// directLimit is the least payload that is worth a read of its own to save a copy. That of a jumbo frame is not.
	directLimit = 24 << 10
	// lookahead is what such a read takes beyond the payload: enough for the small FPDU that ends
	// a 64 KiB message, and the header after it.
	lookahead = 2 << 10
	// readsPerTurn bounds the time for which a fast peer keeps the QP from transmitting.
	readsPerTurn = 8
)

type receiver struct {
	inbound
	// expectLarge says that the last long FPDU was worth placing directly, so the next may be.
	expectLarge bool

	// The FPDU in hand.
	inFrame bool
	header  wire.Header
	sink    sink
	placed  int

	// The messages in hand, which may interleave.
	delivered               [wire.Queues]uint32 // the MSN of the last on each queue
	sendOffset, readOffset  int
	inSend, inRead, inWrite bool
}

// receive handles what the socket has, and reports whether that was anything.
func (q *qp) receive() (moved bool) {
	rx := &q.rx
	rx.takeBuffer()
	for range readsPerTurn {
		n, asked, code := q.read()
		switch {
		case wouldBlock(code):
		case code != 0:
			q.end(connectionLost(code), nil)
		case n == 0:
			q.end(rx.endOfStream(), nil)
		default:
			moved = true
			q.parse()
		}
		if n < asked || !q.connected() {
			break
		}
	}
	if !q.keepsBuffers || !q.connected() {
		rx.returnBuffer(!q.connected())
	}
	return moved
}

func (rx *receiver) endOfStream() error {
	if rx.inFrame || rx.start < rx.end || rx.inSend || rx.inRead || rx.inWrite {
		return errno.New(unix.ECONNRESET, "the peer closed the connection in the middle of a message")
	}
	return verbs.ErrPeerDisconnected
}

func connectionLost(code syscall.Errno) error {
	if code == unix.ECONNRESET || code == unix.EPIPE {
		return errno.New(unix.ECONNRESET, "the peer reset the connection")
	}
	return errno.Errorf(unix.ETIMEDOUT, "the peer's host stopped answering: %w", code)
}

// read makes one system call, and returns how many bytes it got and how many it asked for.
func (q *qp) read() (n, asked int, code syscall.Errno) {
	rx := &q.rx
	rx.makeRoom()
	room, payloadDue := rx.buffer[rx.end:], 0
	if rx.inFrame {
		payloadDue = rx.header.PayloadLen - rx.placed
	}
	if payloadDue >= directLimit {
		n, asked, code = q.readDirect(room[:lookahead])
		if asked > 0 {
			return n, asked, code
		}
	} else if rx.expectLarge {
		room = room[:min(payloadDue+lookahead, len(room))]
	}
	n, code = q.socket.receive(room)
	if code != 0 {
		return 0, len(room), code
	}
	rx.end += n
	return n, len(room), 0
}

// readDirect reads payload into its place, and what follows into rest. It asks for nothing if the
// place is gone, which parse then reports.
func (q *qp) readDirect(rest []byte) (n, asked int, code syscall.Errno) {
	rx := &q.rx
	q.PD.Hold()
	defer q.PD.Release()
	target, _ := q.target()
	if len(target) == 0 {
		return 0, 0, 0
	}
	iovecs := [...]unix.Iovec{iovecOf(target), iovecOf(rest)}
	asked = len(target) + len(rest)
	n, code = q.socket.scatter(iovecs[:])
	if code != 0 {
		return 0, asked, code
	}
	rx.placed += min(n, len(target))
	rx.end += max(n-len(target), 0)
	return n, asked, 0
}

// parse consumes the buffer until it needs more.
func (q *qp) parse() {
	rx := &q.rx
	for q.connected() {
		var used int
		var bad *violation
		switch data := rx.buffer[rx.start:rx.end]; {
		case !rx.inFrame && len(data) == 0:
		case !rx.inFrame:
			used, bad = q.placeSmall(data)
			if used == 0 {
				used, bad = q.parseHeader(data)
			}
		case rx.placed < rx.header.PayloadLen:
			used, bad = q.parsePayload(data)
		case len(data) >= wire.TrailerLen(rx.header.PayloadLen):
			rx.inFrame = false
			used, bad = wire.TrailerLen(rx.header.PayloadLen), q.endSegment()
		}
		if bad != nil {
			q.terminate(bad.err, bad.message)
		}
		if used == 0 {
			return
		}
		rx.start += used
	}
}

func (q *qp) parseHeader(data []byte) (int, *violation) {
	if len(data) < wire.MinFrameLen || len(data) < wire.HeaderLen(data) {
		return 0, nil
	}
	whole := len(data) >= wire.FrameLen(data)
	if q.crc {
		// Nothing of an FPDU is believed, or placed, before its CRC is.
		if !whole {
			return 0, nil
		}
		if !wire.GoodCRC(data[:wire.FrameLen(data)]) {
			return 0, badCRC()
		}
	}
	raw := data[:wire.HeaderLen(data)]
	header, cause := wire.ParseHeader(raw)
	if cause != wire.NoCause {
		return 0, malformed(cause, raw)
	}

	rx := &q.rx
	rx.header, rx.placed = header, 0
	if header.Opcode == wire.OpReadRequest || header.Opcode == wire.OpTerminate {
		if !whole {
			return 0, nil
		}
		return wire.FrameLen(data), q.handleControl(data[len(raw):][:header.PayloadLen])
	}
	if header.PayloadLen >= directLimit || !header.Last || !rx.inSend && !rx.inRead && !rx.inWrite {
		rx.expectLarge = header.PayloadLen >= directLimit && !q.crc
	}
	rx.inFrame = true
	return len(raw), q.beginSegment()
}

func (q *qp) parsePayload(data []byte) (int, *violation) {
	if len(data) == 0 {
		return 0, nil
	}
	q.PD.Hold()
	defer q.PD.Release()
	target, denial := q.target()
	if len(target) == 0 {
		return 0, q.denyTarget(denial)
	}
	n := copy(target, data)
	q.rx.placed += n
	return n, nil
}
