package doctor

// The listener speaks first, so that an asker says nothing to a server of another kind. After its greeting each
// question has one answer. A message is its length and its CRC-32, four bytes each and big-endian, and then JSON.

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// DefaultPort is the listener's, for TCP and UDP. Its RDMA connections come to the next.
const DefaultPort = 9997

const (
	greeting   = "krpingd doctor 1\n"
	maxMessage = 32 << 10
)

type op string

const (
	opDescribe op = "describe" // comes first, and once
	opRoute    op = "route"
	opOpen     op = "open"     // makes the flows of a medium, in the place of any others
	opJoin     op = "join"     // tells them the other end's
	opExchange op = "exchange" // counts what has arrived, and sends a burst
	opCounters op = "counters"
	opServe    op = "serve" // starts a krping server
)

type question struct {
	Op op

	// Addr is the agent's address under test, and Peer the other end's.
	Addr netip.Addr `json:",omitzero"`
	Peer netip.Addr `json:",omitzero"`
	// Software is the software device that the asker's user has named, if any.
	Software string `json:",omitempty"`

	SeenMAC string `json:",omitempty"`

	Medium medium `json:",omitempty"`
	// Largest is the size of the largest packet to come.
	Largest int       `json:",omitempty"`
	Flows   flowAddrs `json:",omitzero"`

	Train uint32 `json:",omitempty"`
	Burst burst  `json:",omitzero"`

	// Port is that of the server whose TCP connections are to be counted.
	Port uint16 `json:",omitempty"`
}

type answer struct {
	Error    string     `json:",omitempty"`
	Facts    endFacts   `json:",omitzero"`
	Route    routeFacts `json:",omitzero"`
	Flows    flowAddrs  `json:",omitzero"`
	Tally    tally      `json:",omitzero"`
	Counters counters   `json:",omitzero"`
	Port     uint16     `json:",omitempty"`
}

// The errors that an asker knows by their text.
var (
	errDamaged   = errors.New("a message between the two doctors arrived changed")
	errPortTaken = errors.New("another program has UDP port 4791, which roce0 needs")
)

func writeMessage[M question | answer](w io.Writer, m M) error {
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	frame := binary.BigEndian.AppendUint32(nil, uint32(len(body)))
	_, err = w.Write(append(binary.BigEndian.AppendUint32(frame, crc32.ChecksumIEEE(body)), body...))
	return err
}

func readMessage[M question | answer](r io.Reader) (m M, err error) {
	var head [8]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return m, err
	}
	length := binary.BigEndian.Uint32(head[:])
	if length > maxMessage {
		return m, fmt.Errorf("a message of %d bytes is over the limit of %d", length, maxMessage)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return m, err
	}
	if crc32.ChecksumIEEE(body) != binary.BigEndian.Uint32(head[4:]) {
		return m, errDamaged
	}
	return m, json.Unmarshal(body, &m)
}

// hardenControl keeps a connection alive on the links that it is there to examine: its segments are small
// enough for any path, and a lost one is sent again without a growing pause.
func hardenControl(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { // it works without either
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, 536)
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_THIN_LINEAR_TIMEOUTS, 1)
	})
}

// An asker puts questions to an agent, here or in a listener.
type asker interface {
	ask(ctx context.Context, q question) (answer, error)
}

// A remoteAgent is the connection to a listener.
type remoteAgent struct {
	conn net.Conn
	// broken is set once the questions and answers are out of step.
	broken error
}

func (r *remoteAgent) ask(ctx context.Context, q question) (a answer, err error) {
	if r.broken != nil {
		return a, r.broken
	}
	start := time.Now()
	defer context.AfterFunc(ctx, func() { _ = r.conn.SetDeadline(time.Unix(1, 0)) })()
	if err = writeMessage(r.conn, q); err == nil {
		a, err = readMessage[answer](r.conn)
	}
	switch {
	case errors.Is(err, errDamaged), a.Error == errDamaged.Error():
		r.broken = errDamaged
	case err != nil && ctx.Err() != nil && time.Since(start) > 5*time.Second:
		r.broken = fmt.Errorf("the listener has not answered for %v: it is suspended, or the link has died", time.Since(start).Round(time.Second))
	case err != nil && ctx.Err() != nil:
		r.broken = context.Cause(ctx)
	case err != nil:
		r.broken = fmt.Errorf("the connection to the listener failed: %w", err)
	default:
		return a, a.err()
	}
	return a, r.broken
}

func (a *answer) err() error {
	switch a.Error {
	case "":
		return nil
	case errPortTaken.Error():
		return fmt.Errorf("at the listener, %w", errPortTaken)
	}
	return fmt.Errorf("the listener says: %.300s", escape.Peer([]byte(a.Error)))
}
