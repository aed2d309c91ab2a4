package wire

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
)

// Keys are what one end tells of a QP. An exchange of the first QP's also serves as a barrier.
type Keys struct {
	LID, Reads, QPN, PSN, RKey uint32
	Addr                       uint64
	// GID is absent on InfiniBand, unless the command has named one. Only the binary form has its index.
	GID      netip.Addr
	GIDIndex int32
}

// The lengths of the text form, which goes over TCP. Each ends with its only NUL.
const (
	TextLen        = 59
	TextWithGIDLen = 108
)

// Text returns that form.
func (k Keys) Text() []byte {
	text := fmt.Appendf(nil, "%04x:%04x:%06x:%06x:%08x:%016x:", k.LID, k.Reads, k.QPN, k.PSN, k.RKey, k.Addr)
	if !k.GID.IsValid() {
		return append(text, "00000000\x00"...)
	}
	for _, b := range k.GID.As16() {
		text = fmt.Appendf(text, "%02x:", b)
	}
	return append(text, "00000000:\x00"...)
}

var textForm = regexp.MustCompile(`^([[:xdigit:]]{4}):([[:xdigit:]]{4}):([[:xdigit:]]{6}):([[:xdigit:]]{6}):([[:xdigit:]]{8}):([[:xdigit:]]{16}):` +
	`(?:((?:[[:xdigit:]]{2}:){16})[[:xdigit:]]{8}:|[[:xdigit:]]{8})\x00$`)

// ParseText undoes Text.
func ParseText(item []byte) (Keys, error) {
	fields := textForm.FindSubmatch(item)
	if fields == nil {
		return Keys{}, bad("the keys of a QP", item)
	}
	hex := func(digits []byte) uint64 {
		n, _ := strconv.ParseUint(string(digits), 16, 64)
		return n
	}
	k := Keys{
		LID: uint32(hex(fields[1])), Reads: uint32(hex(fields[2])), QPN: uint32(hex(fields[3])), PSN: uint32(hex(fields[4])),
		RKey: uint32(hex(fields[5])), Addr: hex(fields[6]),
	}
	if digits := fields[7]; digits != nil {
		var gid [16]byte
		for i := range gid {
			gid[i] = byte(hex(digits[3*i:][:2]))
		}
		k.GID = netip.AddrFrom16(gid)
	}
	return k, nil
}

// The binary form goes over a connection of the connection manager. It is a C struct: this, a gap in later
// versions, and a tail.
type binaryHead struct {
	LID, Reads, QPN, PSN, RKey, _ uint32
	Addr                          uint64
}

type binaryTail struct {
	GID      [16]byte
	_        uint32
	GIDIndex int32
}

const headLen, tailLen = 32, 24

// BinaryLen is the length of that form, for a peer.
func BinaryLen(peer Version) int {
	if peer >= WithLongKeys {
		return headLen + 8 + tailLen
	}
	return headLen + tailLen
}

// Binary returns that form.
func (k Keys) Binary(peer Version) []byte {
	item, tail := make([]byte, BinaryLen(peer)), binaryTail{GIDIndex: k.GIDIndex}
	if k.GID.IsValid() {
		tail.GID = k.GID.As16()
	}
	_, _ = binary.Encode(item, be, binaryHead{LID: k.LID, Reads: k.Reads, QPN: k.QPN, PSN: k.PSN, RKey: k.RKey, Addr: k.Addr}) // there is room
	_, _ = binary.Encode(item[len(item)-tailLen:], be, tail)
	return item
}

// ParseBinary undoes Binary.
func ParseBinary(item []byte, peer Version) (Keys, error) {
	if len(item) != BinaryLen(peer) {
		return Keys{}, bad("the keys of a QP", item)
	}
	var head binaryHead
	var tail binaryTail
	_, _ = binary.Decode(item, be, &head) // there is enough
	_, _ = binary.Decode(item[len(item)-tailLen:], be, &tail)
	k := Keys{LID: head.LID, Reads: head.Reads, QPN: head.QPN, PSN: head.PSN, RKey: head.RKey, Addr: head.Addr, GIDIndex: tail.GIDIndex}
	if tail.GID != [16]byte{} {
		k.GID = netip.AddrFrom16(tail.GID)
	}
	return k, nil
}
