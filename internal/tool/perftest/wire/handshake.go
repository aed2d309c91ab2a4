// Package wire is the format of perftest's side channel. It does no I/O.
//
// Each step there is an exchange: the end that was given a host sends an item, and the other answers with one of
// the same kind. There is no framing. Numbers are big-endian.
package wire

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
)

// The lengths of the items.
const (
	VersionLen = 16
	SizeLen    = 4
	MTULen     = 2
	FigureLen  = 8
)

var be = binary.BigEndian

func bad(what string, item []byte) error {
	return errno.Errorf(unix.EPROTO, "the peer sent \"%s\" in the place of %s", escape.Peer(item[:min(len(item), 24)]), what)
}

// A Version is perftest's own number, in hundredths.
type Version int

// The versions at which the protocol has changed.
const (
	Oldest         Version = 570
	WithImmediate  Version = 620
	WithParameters Version = 628
	WithLongKeys   Version = 629
	// Own is the one that krpingd announces. It speaks as an older one does to such a peer.
	Own = WithLongKeys
)

func (v Version) String() string { return fmt.Sprintf("%d.%02d", v/100, v%100) }

// Encode returns the item.
func (v Version) Encode() []byte {
	return append([]byte(v.String()), make([]byte, VersionLen-len(v.String()))...)
}

var versionForm = regexp.MustCompile(`^[0-9]{1,2}\.[0-9]{1,3}$`)

// MayStartVersion reports whether an item can begin so. What cannot need not be waited for.
func MayStartVersion(start []byte) bool { return len(start) == 0 || start[0] >= '0' && start[0] <= '9' }

// ParseVersion refuses one that is older than [Oldest].
func ParseVersion(item []byte) (Version, error) {
	text, _, _ := bytes.Cut(item, []byte{0})
	if !versionForm.Match(text) {
		return 0, fmt.Errorf("%w: it is not perftest", bad("a version", item))
	}
	number, _ := strconv.ParseFloat(string(text), 64)
	v := Version(math.Round(number * 100))
	if v < Oldest {
		return 0, errno.Errorf(unix.EPROTO, "the peer is perftest %v, and the oldest that works is %v", v, Oldest)
	}
	return v, nil
}

// EncodeSize is for the size of a page or of a cache line.
func EncodeSize(size int) []byte { return be.AppendUint32(nil, uint32(size)) }

// ParseSize takes only what some machine has, since buffers are as large as a page.
func ParseSize(item []byte) (int, error) {
	const least, most = 16, 64 << 10
	if len(item) != SizeLen || be.Uint32(item) < least || be.Uint32(item) > most || bits.OnesCount32(be.Uint32(item)) != 1 {
		return 0, bad("the size of a page or a cache line", item)
	}
	return int(be.Uint32(item)), nil
}

// EncodeMTU takes a power of two from 256 to 4096.
func EncodeMTU(mtu int) []byte { return []byte{'0' + byte(bits.Len(uint(mtu/256))), 0} }

// ParseMTU undoes EncodeMTU.
func ParseMTU(item []byte) (int, error) {
	if len(item) != MTULen || item[0] < '1' || item[0] > '5' {
		return 0, bad("an MTU", item)
	}
	return 128 << (item[0] - '0'), nil
}

// A Report is a row of a bandwidth test. Peak and Average are in the unit that their sender shows, which it does not tell.
type Report struct {
	Size, Iterations    uint64
	Peak, Average, Mpps float64
}

// ReportItems is how many exchanges a report takes.
const ReportItems = 5

// Encode returns the items, one after another.
func (r Report) Encode() []byte {
	items, _ := binary.Append(nil, be, r) // whose size is fixed
	return items
}

// ParseReport is for that of an end that has measured. A passive one sends garbage.
func ParseReport(items []byte) (r Report, err error) {
	const most = 1e12
	_, err = binary.Decode(items, be, &r)
	for _, figure := range []float64{r.Peak, r.Average, r.Mpps} {
		if err != nil || r.Size > math.MaxUint32 || r.Iterations > 1<<48 || !(figure >= 0 && figure < most) {
			return Report{}, bad("a report", items)
		}
	}
	return r, nil
}
