package krping

// Between two krpingd ends, four things are added to the module's protocol. The module and rping
// ignore the first, and so never meet the others.
//
//  1. The client's private data is a hello, which says what test it wants.
//  2. The server's private data is the magic, and then its flags or, in a rejection, the reason as text.
//  3. A client that ends well sends a goodbye, so that its server can tell it from one that died.
//  4. A server that is stopped asks its client to end, so that it learns whether the client was well.
//
// warmup.go, join.go and sink.go have what warmup=, qps= and op=send add to that.

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs"
)

// A hello is the magic, and then these, big-endian. Later releases may append fields that are safe
// to ignore, up to 56 bytes in all. Any other change takes a new version.
//
//	offset  bytes
//	4       1      version
//	5       1      test
//	6       2      flags
//	8       4      size
//	12      4      count, or 0
//	16      1      abilities
//	17      16     a helloTail
//	33      8      helloTimes, only from a client with duplex
const (
	magic        = harness.Magic
	helloVersion = 1
	abilitiesAt  = 16
	helloLen     = 33
	// A welcome is the magic, two bytes of flags, and the abilities.
	welcomeLen = len(magic) + 3
	// abilities is the same in every hello and welcome. Its bits say that an end knows the notices of a stop,
	// and that it offers bw at least one page.
	abilities = 3
)

// A helloTail is safe to ignore unless a flag says otherwise.
type helloTail struct {
	membership
	MTU uint16
	// Inline is 1 more than inline=, or 0.
	Inline uint16
}

// helloTimes tell a duplex server when to end its own stream. If it went on until the client's goodbye, its data
// would keep that goodbye waiting on a slow link. They are in milliseconds, and 0 means no limit.
type helloTimes struct{ Duration, Warmup uint32 }

func milliseconds(d time.Duration) uint32 {
	return uint32(min((d + time.Millisecond - 1).Milliseconds(), math.MaxUint32))
}

// adoptTimes leaves the times at 0 if the hello has none.
func (c *config) adoptTimes(hello []byte) {
	var times helloTimes
	_, _ = binary.Decode(hello[min(helloLen, len(hello)):], binary.BigEndian, &times)
	c.clientDuration, c.clientWarmup = time.Duration(times.Duration)*time.Millisecond, time.Duration(times.Warmup)*time.Millisecond
}

// A membership says which of a client's connections this is.
type membership struct {
	// Group is a random number that they share.
	Group        uint64
	Index, Count uint16
}

// tailOf is zero for a hello that has none.
func tailOf(hello []byte) (tail helloTail) {
	if fromKrpingd(hello) && len(hello) >= helloLen {
		_, _ = binary.Decode(hello[abilitiesAt+1:], binary.BigEndian, &tail)
	}
	return tail
}

// helloKinds has each test at its number.
var helloKinds = []Kind{1: Ping, ReadLatency, WriteLatency, Bandwidth, FastRegLoop}

// A peerKind is what the other end is known to do.
type peerKind uint8

const (
	foreignPeer peerKind = iota // The module and rping are foreign.
	krpingdPeer
)

// peerKindOf reads a hello or a welcome.
func peerKindOf(privateData []byte) peerKind {
	if fromKrpingd(privateData) {
		return krpingdPeer
	}
	return foreignPeer
}

type helloFlags uint16

const (
	wantsValidate helloFlags = 1 << iota
	wantsServerInv
	wantsReadInv
	wantsLocalDMAKey
	hasFixedKeys // which the server must not invalidate
	wantsDuplex
	wantsReads
	wantsSends
	wantsWarmup
	needsTail  // for its connections or its MTU
	knownFlags = needsTail<<1 - 1
)

// sharedOptions are those that a client passes on to its server.
func (c *config) sharedOptions() map[helloFlags]*bool {
	return map[helloFlags]*bool{
		wantsValidate: &c.validate, wantsServerInv: &c.serverInv, wantsReadInv: &c.readInv, wantsLocalDMAKey: &c.localDMAKey,
		wantsDuplex: &c.duplex,
	}
}

func (c *config) flags() (flags helloFlags) {
	for flag, set := range c.sharedOptions() {
		if *set {
			flags |= flag
		}
	}
	return flags
}

func (c *config) hello(mode MemMode, member membership) []byte {
	flags := c.flags()
	for flag, applies := range map[helloFlags]bool{
		hasFixedKeys: mode == MR || mode == DMA, wantsReads: c.op == verbs.OpRead, wantsSends: c.op == verbs.OpSend,
		wantsWarmup: c.warmsUp(), needsTail: c.qps > 1 || c.mtu != 0,
	} {
		if applies {
			flags |= flag
		}
	}
	b := append([]byte(magic), helloVersion, byte(slices.Index(helloKinds, c.kind())))
	b = binary.BigEndian.AppendUint16(b, uint16(flags))
	b = binary.BigEndian.AppendUint32(b, uint32(c.size))
	b = append(binary.BigEndian.AppendUint32(b, uint32(c.count)), abilities)
	b, _ = binary.Append(b, binary.BigEndian, helloTail{membership: member, MTU: uint16(c.mtu), Inline: uint16(c.inline + 1)}) // it has a fixed size
	if c.duplex {
		b, _ = binary.Append(b, binary.BigEndian, helloTimes{Duration: milliseconds(c.duration), Warmup: milliseconds(c.warmup)})
	}
	return b
}

func fromKrpingd(privateData []byte) bool { return bytes.HasPrefix(privateData, []byte(magic)) }

// adopt takes from a client's hello what a server's command left unsaid. Its error is the reason
// to reject the client.
func (c *config) adopt(hello []byte) error {
	if len(hello) < helloLen {
		return errno.New(unix.EPROTO, "the client's hello is cut short")
	}
	flags := helloFlags(binary.BigEndian.Uint16(hello[6:]))
	size, count := int(binary.BigEndian.Uint32(hello[8:])), int(binary.BigEndian.Uint32(hello[12:]))
	var kind Kind
	if int(hello[5]) < len(helloKinds) {
		kind = helloKinds[hello[5]]
	}
	var conflict string
	switch {
	case hello[4] != helloVersion || kind == "" || flags&^knownFlags != 0:
		conflict = "the client asks for something that the server does not know: upgrade the server"
	case len(c.kinds) > 0 && kind != c.kind():
		conflict = fmt.Sprintf("the client's test is %s and the server's is %s: leave the test off the server", kind, c.kind())
	case size < 1 || size > maxSize:
		conflict = fmt.Sprintf("the client's size of %d is out of range", size)
	case c.sizeGiven && kind != FastRegLoop && (size > c.size || size < c.size && kind != Ping):
		return atStep(StepCheckSize,
			errno.Errorf(unix.EPROTO, "the client's size is %d and the server's is %d: leave size= off the server", size, c.size))
	case count > 0 && count < c.count:
		conflict = fmt.Sprintf("the client's count is %d and the server's is %d: leave count= off the server", count, c.count)
	case c.serverInv && kind == Ping && flags&hasFixedKeys != 0:
		conflict = "the server has server_inv, which needs a client with mem_mode=fastreg or mw"
	}
	if conflict != "" {
		return errno.New(unix.EPROTO, conflict)
	}

	if err := c.adoptTail(tailOf(hello), flags, kind); err != nil {
		return errno.Wrap(unix.EPROTO, err)
	}

	if !c.sizeGiven {
		c.size = size
	}
	c.clientCount, c.clientWarmsUp = count, flags&wantsWarmup != 0
	c.adoptTimes(hello)
	if kind != Ping {
		c.kinds = []Kind{kind}
	}
	for flag, set := range c.sharedOptions() {
		*set = *set || flags&flag != 0
	}
	if err := c.fitToKind(); err != nil {
		return errno.Errorf(unix.EPROTO, "the client's options do not fit the server's: %w", err)
	}
	return nil
}

func (c *config) adoptTail(tail helloTail, flags helloFlags, kind Kind) error {
	op, qps, mtu := verbs.OpWrite, max(int(tail.Count), 1), int(tail.MTU)
	if flags&wantsReads != 0 {
		op = verbs.OpRead
	} else if flags&wantsSends != 0 {
		op = verbs.OpSend
	}
	switch {
	case qps > maxQPs || kind != Bandwidth && (qps > 1 || op != verbs.OpWrite):
		return errors.New("the client asks for something that the server does not know: upgrade the server")
	case tail.Index != 0:
		return errors.New("the client's other connections have gone")
	case c.op != 0 && c.op != op:
		return fmt.Errorf("the client's op is %s and the server's is %s: leave op= off the server", opNames[op], opNames[c.op])
	case c.qps != 0 && c.qps != qps:
		return fmt.Errorf("the client's qps is %d and the server's is %d: leave qps= off the server", qps, c.qps)
	case c.mtu != 0 && mtu != 0 && c.mtu != mtu:
		return fmt.Errorf("the client's mtu is %d and the server's is %d: leave mtu= off the server", mtu, c.mtu)
	}
	if kind == Bandwidth {
		c.op, c.qps = op, qps
	}
	c.mtu, c.clientInline = cmp.Or(mtu, c.mtu), int(tail.Inline)-1
	return nil
}

// welcome is a server's answer to a hello.
func (c *config) welcome(client peerKind) []byte {
	if client == foreignPeer {
		return nil
	}
	return append(binary.BigEndian.AppendUint16([]byte(magic), uint16(c.flags())), abilities)
}

// adoptWelcome takes the options of a server that, in a benchmark, need the client's help.
func (c *config) adoptWelcome(welcome []byte) {
	if len(welcome) >= welcomeLen && c.kind() != Ping {
		flags := helloFlags(binary.BigEndian.Uint16(welcome[len(magic):]))
		c.validate, c.duplex = c.validate || flags&wantsValidate != 0, c.duplex || flags&wantsDuplex != 0
	}
}
