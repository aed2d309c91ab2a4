package dtest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// The protocol negotiates nothing, so ends with different flags fail in odd ways, or pass. To a
// krpingd server a client sends a digest of them, in the 8 bytes of private data that the greeting leaves:
// digestMark, a bit for each of termFlags, and -B and the low half of -i, big-endian.
const digestMark = 'K'

type digestFlag struct {
	name string
	on   bool
}

func (a *args) digestFlags() []digestFlag {
	return []digestFlag{
		{"-W", a.pingPong}, {"-D", a.checkData}, {"-a", a.powersOfTwo && a.sizeStep == 0},
		{"-w", a.writeOnly && !a.pingPong}, {"-u", a.oneWay && !a.pingPong},
	}
}

func (a *args) flagDigest() []byte {
	var bits byte
	for i, flag := range a.digestFlags() {
		if flag.on {
			bits |= 1 << i
		}
	}
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint32([]byte{digestMark, bits}, uint32(a.burst)), uint16(a.sizeStep))
}

func (a *args) describe(flagDigest []byte) string {
	var words []string
	for i, flag := range a.digestFlags() {
		if flagDigest[1]&(1<<i) != 0 {
			words = append(words, flag.name)
		}
	}
	if step := binary.BigEndian.Uint16(flagDigest[6:]); step != 0 {
		words = append(words, fmt.Sprint("-i ", step))
	}
	return strings.Join(append(words, fmt.Sprint("-B ", binary.BigEndian.Uint32(flagDigest[2:]))), " ")
}

// checkDigest takes what follows the greeting in a request, and reports whether that is a digest.
func (a *args) checkDigest(rest []byte) (found bool, err error) {
	own := a.flagDigest()
	found = len(rest) >= len(own) && rest[0] == digestMark
	if found && !bytes.HasPrefix(rest, own) {
		err = errno.Errorf(unix.EPROTO, "the client has %s and the server has %s: give both ends the same flags", a.describe(rest), a.describe(own))
	}
	return found, err
}
