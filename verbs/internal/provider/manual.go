package provider

import (
	"cmp"
	"math/bits"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// ResolvedQKey is that of every datagram QP that the connection manager has set up.
const ResolvedQKey = 0x01234567

// CheckManual returns an EINVAL for what [verbs.QP.ConnectTo] cannot take.
func CheckManual(peer verbs.QPAddress, params verbs.ConnParams, maxReads int) error {
	const most = 1<<24 - 1
	if params.MTU == 0 || params.CRC {
		return errno.New(unix.EINVAL, "a QP that is connected by hand needs an MTU, and has no MPA CRCs")
	}
	return cmp.Or(CheckParams(params, 0, maxReads), CheckRange("QPN", int(peer.QPN), 2, most-1), CheckRange("PSN", int(peer.PSN), 0, most))
}

// TimeCode returns the least code whose time, 4.096 µs × 2^code, is at least d. 0 would mean forever.
func TimeCode(d time.Duration) int {
	return min(max(bits.Len64(uint64(max(d-1, 0)/4096)), 1), 31)
}
