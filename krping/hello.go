package krping

// Between two krpingd ends, four things are added to the module's protocol. The module and rping
// ignore the first, and so never meet the others.
//
//  1. The client's private data is a hello, which says what test it wants.
//  2. The server's private data is the magic, and then its flags or, in a rejection, the reason as text.
//  3. A client that ends well sends a goodbye, so that its server can tell it from one that died.
//  4. A server that is stopped asks its client to end, so that it learns whether the client was well.

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/pingstep"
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
//	16      1      abilities; the first release has none
const (
	magic        = "KRPD"
	helloVersion = 1
	// helloLen and welcomeLen leave out the abilities.
	helloLen   = 16
	welcomeLen = len(magic) + 2
)

// helloKinds has each test at its number.
var helloKinds = []Kind{1: Ping, ReadLatency, WriteLatency, Bandwidth, FastRegLoop}

// A peerKind is what the other end is known to do.
type peerKind uint8

const (
	foreignPeer      peerKind = iota // the module or rping
	firstKrpingd                     // it says goodbye
	stoppableKrpingd                 // it also knows the other notices
)

// knowsStop is the bit, in the byte of abilities, for an end that knows all notices. A welcome has it
// only if the hello had.
const knowsStop = 1

// peerKindOf reads a hello or a welcome, which has its abilities at that offset if it has any.
func peerKindOf(privateData []byte, abilities int) peerKind {
	switch {
	case !fromKrpingd(privateData):
		return foreignPeer
	case len(privateData) > abilities && privateData[abilities]&knowsStop != 0:
		return stoppableKrpingd
	}
	return firstKrpingd
}

type helloFlags uint16

const (
	wantsValidate helloFlags = 1 << iota
	wantsServerInv
	wantsReadInv
	wantsLocalDMAKey
	hasFixedKeys // which the server must not invalidate
	wantsDuplex
	knownFlags = wantsDuplex<<1 - 1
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

func (c *config) hello(mode MemMode) []byte {
	flags := c.flags()
	if mode == MR || mode == DMA {
		flags |= hasFixedKeys
	}
	b := append([]byte(magic), helloVersion, byte(slices.Index(helloKinds, c.kind())))
	b = binary.BigEndian.AppendUint16(b, uint16(flags))
	b = binary.BigEndian.AppendUint32(b, uint32(c.size))
	return append(binary.BigEndian.AppendUint32(b, uint32(c.count)), knowsStop)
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
		return pingstep.Mark(pingstep.CheckSize,
			errno.Errorf(unix.EPROTO, "the client's size is %d and the server's is %d: leave size= off the server", size, c.size))
	case count > 0 && count < c.count:
		conflict = fmt.Sprintf("the client's count is %d and the server's is %d: leave count= off the server", count, c.count)
	case c.serverInv && kind == Ping && flags&hasFixedKeys != 0:
		conflict = "the server has server_inv, which needs a client with mem_mode=fastreg or mw"
	}
	if conflict != "" {
		return errno.New(unix.EPROTO, conflict)
	}

	if !c.sizeGiven {
		c.size = size
	}
	c.clientCount = count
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

// welcome is a server's answer to a hello.
func (c *config) welcome(client peerKind) []byte {
	if client == foreignPeer {
		return nil
	}
	welcome := binary.BigEndian.AppendUint16([]byte(magic), uint16(c.flags()))
	if client == stoppableKrpingd {
		welcome = append(welcome, knowsStop)
	}
	return welcome
}

// adoptWelcome takes the options of a server that, in a benchmark, need the client's help.
func (c *config) adoptWelcome(welcome []byte) {
	if len(welcome) >= welcomeLen && c.kind() != Ping {
		flags := helloFlags(binary.BigEndian.Uint16(welcome[len(magic):]))
		c.validate, c.duplex = c.validate || flags&wantsValidate != 0, c.duplex || flags&wantsDuplex != 0
	}
}

// rejection is the private data that tells a client why, cut to limit bytes.
func rejection(why error, limit int) []byte {
	data := magic + why.Error()
	return []byte(data[:min(len(data), limit)])
}

// reasonIn returns the text of a rejection, if it has any.
func reasonIn(privateData []byte) string {
	if !fromKrpingd(privateData) {
		return ""
	}
	return escape.Peer(bytes.TrimRight(privateData[len(magic):], "\x00"))
}
