package dapltest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/kdapl"
)

// Every message is one Send, little-endian and padded with zeros.
const (
	protocolVersion = 6
	controlLen      = 8192
	keyLen          = 12
	keyTableLen     = maxOps * keyLen
	syncLen         = 64
	// transactionGreeting is the private data of each data connection.
	transactionGreeting = "DAPL and RDMA rule! Test 4321."
)

type clientInfo struct {
	Version, LittleEndian uint32
	Kind                  testKind
	Connections           uint32
}

type serverInfo struct {
	Version, LittleEndian, FirstPort uint32
}

type wireOp struct {
	ByServer               uint32
	Transfer               transfer
	Segments, Size, Paired uint32
}

type transactionMessage struct {
	Version, LittleEndian          uint32
	Host                           [256]byte
	Iterations, Threads, Endpoints uint32
	_                              uint32 // use a CNO
	RSPs, Debug, Validate, Poll    uint32
	Port                           uint64
	Adapter                        [256]byte
	QoS, OpCount                   uint32
	Ops                            [maxOps]wireOp
}

type performanceMessage struct {
	Version, LittleEndian uint32
	Host, Adapter         [256]byte
	QoS, Debug, Poll      uint32
	Iterations, Depth     uint32
	Transfer              transfer
	Size, Segments        uint32
	_                     uint32 // use RSPs
	Port                  uint64
}

type quitMessage struct {
	Host, Adapter [256]byte
	Debug, QoS    uint32
	Port          uint64
}

// A controlMessage is shorter than controlLen, so coding one cannot fail.
type controlMessage interface {
	clientInfo | serverInfo | transactionMessage | performanceMessage | quitMessage
}

func encode[M controlMessage](into []byte, message M) {
	clear(into)
	_, _ = binary.Encode(into, binary.LittleEndian, &message)
}

func decode[M controlMessage](from []byte) (message M) {
	_, _ = binary.Decode(from, binary.LittleEndian, &message)
	return message
}

func flag(on bool) uint32 {
	if on {
		return 1
	}
	return 0
}

func padded(text string) (field [256]byte) {
	copy(field[:255], text)
	return field
}

// count keeps a peer's number positive on a 32-bit machine too.
func count(n uint32) int { return int(min(n, math.MaxInt32)) }

// encode fills the client's two messages.
func (c *command) encode(info, body []byte) {
	encode(info, clientInfo{Version: protocolVersion, LittleEndian: 1, Kind: c.kind, Connections: uint32(c.connections())})
	host, adapter := padded(c.host), padded(c.adapter)
	switch c.kind {
	case transactionTest:
		m := transactionMessage{
			Version: protocolVersion, LittleEndian: 1, Host: host, Adapter: adapter, Port: uint64(c.port), QoS: uint32(c.qos),
			Iterations: uint32(c.iterations), Threads: uint32(c.threads), Endpoints: uint32(c.endpoints), OpCount: uint32(len(c.ops)),
			RSPs: flag(c.rsps), Debug: flag(c.debug), Validate: flag(c.validate), Poll: flag(c.poll),
		}
		for i, o := range c.ops {
			m.Ops[i] = wireOp{ByServer: flag(o.byServer), Transfer: o.transfer, Segments: uint32(o.segments), Size: uint32(o.size), Paired: flag(o.paired)}
		}
		encode(body, m)
	case performanceTest:
		m := performanceMessage{
			Version: protocolVersion, LittleEndian: 1, Host: host, Adapter: adapter, Port: uint64(c.port), QoS: uint32(c.qos),
			Debug: flag(c.debug), Poll: flag(c.poll), Iterations: uint32(c.iterations), Depth: uint32(c.depth),
			Transfer: c.ops[0].transfer, Size: uint32(c.ops[0].size), Segments: uint32(c.ops[0].segments),
		}
		if c.depth == 0 {
			m.Depth = math.MaxUint32
		}
		encode(body, m)
	case quitTest:
		encode(body, quitMessage{Host: host, Adapter: adapter, Debug: flag(c.debug), QoS: uint32(c.qos), Port: uint64(c.port)})
	}
}

// decodeCommand returns what a server needs of a command, if that is sound and within the limits.
func decodeCommand(kind testKind, body []byte) (c command, err error) {
	c.kind = kind
	switch kind {
	case transactionTest:
		m := decode[transactionMessage](body)
		if m.OpCount > maxOps {
			return c, fmt.Errorf("%d OPs is %w of %d", m.OpCount, errOverLimit, maxOps)
		}
		c.iterations, c.threads, c.endpoints = count(m.Iterations), count(m.Threads), count(m.Endpoints)
		c.rsps, c.debug, c.validate, c.poll = m.RSPs != 0, m.Debug != 0, m.Validate != 0, m.Poll != 0
		for _, o := range m.Ops[:m.OpCount] {
			c.ops = append(c.ops, op{byServer: o.ByServer != 0, transfer: o.Transfer, size: count(o.Size), segments: count(o.Segments)})
		}
	case performanceTest:
		m := decode[performanceMessage](body)
		c.iterations, c.debug = count(m.Iterations), m.Debug != 0
		c.ops = []op{{transfer: m.Transfer, size: count(m.Size), segments: count(m.Segments)}}
	case quitTest:
	default:
		return c, fmt.Errorf("there is no test number %d", uint32(kind))
	}
	return c, c.check()
}

// A key is written in the byte order of its receiver. This end always says that it is little-endian.
func encodeKey(into []byte, remote kdapl.RemoteSegment, peerLittleEndian uint32) {
	var order binary.ByteOrder = binary.LittleEndian
	if peerLittleEndian == 0 {
		order = binary.BigEndian
	}
	order.PutUint32(into, remote.Context)
	order.PutUint64(into[4:], remote.Address)
}

func decodeKey(from []byte, length int) kdapl.RemoteSegment {
	return kdapl.RemoteSegment{Context: binary.LittleEndian.Uint32(from), Address: binary.LittleEndian.Uint64(from[4:]), Length: length}
}

// The protocol has no way to refuse. A krpingd server sends a short message in the place of its
// serverInfo: this mark, an errno and the reason. The real client gives up on its length.
const refusalMark = "KRPD"

func encodeRefusal(into []byte, why error) (length int) {
	message := append(append([]byte(refusalMark), byte(errno.Of(why))), why.Error()...)
	return copy(into[:min(len(into), 512)], message)
}

// decodeRefusal returns nil for any other message.
func decodeRefusal(message []byte) error {
	rest, marked := bytes.CutPrefix(message, []byte(refusalMark))
	if !marked || len(rest) == 0 {
		return nil
	}
	code := syscall.Errno(rest[0])
	if code != unix.EAGAIN && code != unix.EOPNOTSUPP {
		code = unix.ECONNREFUSED
	}
	return errno.Errorf(code, "the server refused the test: %.512s", bytes.TrimRight(rest[1:], "\x00"))
}
