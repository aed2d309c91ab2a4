// Package provider is what all providers share, in software or not: the table of opcodes,
// checks, counts and queues.
package provider

import (
	"cmp"
	"errors"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// CheckRange returns an EINVAL that names what, unless value is from least to most.
func CheckRange(what string, value, least, most int) error {
	if value < least || value > most {
		return errno.Errorf(unix.EINVAL, "%s %d is out of range (%d to %d)", what, value, least, most)
	}
	return nil
}

// Measure checks a scatter/gather list and returns its total length.
func Measure(list []verbs.SGE, maxSGEs, maxSize int) (int, error) {
	length := 0
	for i := range list {
		length += len(list[i].Bytes)
	}
	if len(list) <= maxSGEs && length <= maxSize {
		return length, nil
	}
	return length, cmp.Or(CheckRange("SGE count", len(list), 0, maxSGEs), CheckRange("message size", length, 0, maxSize))
}

// CheckRegion returns an EINVAL for memory that cannot be registered with those rights.
func CheckRegion(memory []byte, access verbs.Access) error {
	switch {
	case len(memory) == 0:
		return errno.New(unix.EINVAL, "cannot register 0 bytes")
	case !Consistent(access):
		return errno.New(unix.EINVAL, "remote write or atomic access needs local write access too")
	}
	return nil
}

// Consistent reports whether a region can have this set of rights.
func Consistent(access verbs.Access) bool {
	return access&(verbs.RemoteWrite|verbs.RemoteAtomic) == 0 || access&verbs.LocalWrite != 0
}

// CheckParams returns an EINVAL for connection parameters beyond a device's limits.
func CheckParams(params verbs.ConnParams, maxData, maxReads int) error {
	return errors.Join(
		CheckPrivateData(params.PrivateData, maxData),
		CheckRange("IRD", params.IRD, 0, maxReads),
		CheckRange("ORD", params.ORD, 0, maxReads),
		CheckRange("retry count", *cmp.Or(params.Retries, new(0)), 0, 7),
		CheckRange("source port", int(cmp.Or(params.SourcePort, verbs.FirstFlowPort)), verbs.FirstFlowPort, math.MaxUint16),
	)
}

// TOSOr returns the type of service that params ask for, or usual if they leave the choice open.
func TOSOr(params verbs.ConnParams, usual uint8) uint8 { return *cmp.Or(params.TOS, &usual) }

// ECNBits are the bits of the type of service that TCP sets by itself.
const ECNBits = 3

// CheckPrivateData returns an EINVAL for too much of it.
func CheckPrivateData(data []byte, most int) error {
	return CheckRange("private data length", len(data), 0, most)
}

// CheckQueues returns an EINVAL for the sizes of a QP that are beyond a device's limits.
func CheckQueues(config verbs.QPConfig, limits verbs.Limits) error {
	return errors.Join(
		CheckRange("send queue depth", config.SendDepth, 1, limits.QueueDepth),
		CheckRange("receive queue depth", config.RecvDepth, 0, limits.QueueDepth),
		CheckRange("SGE count", config.MaxSGEs, 0, limits.SGEs),
	)
}

// AddressOf returns the address of the first byte of b.
func AddressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// The refusals that every provider words alike.
var (
	ErrNotConnected   = errno.New(unix.ENOTCONN, "the QP is not connected")
	ErrSendQueueFull  = errno.New(unix.ENOMEM, "the send queue is full")
	ErrRecvQueueFull  = errno.New(unix.ENOMEM, "the receive queue is full")
	ErrUsesSRQ        = errno.New(unix.EINVAL, "the QP takes its receives from an SRQ")
	ErrQPUsed         = errno.New(unix.EINVAL, "the QP has been used for a connection already")
	ErrForeignQP      = errno.New(unix.EINVAL, "the QP is not on the device that the request came to")
	ErrWrongKindOfQP  = errno.New(unix.EINVAL, "a datagram QP answers the request of another, and no other does")
	ErrNotPrepared    = errno.New(unix.EINVAL, "ConnectTo comes once, after Prepare")
	ErrForeignParts   = errno.New(unix.EINVAL, "a QP needs a PD and two CQs of its own device, and any SRQ in that PD")
	ErrAnswered       = errno.New(unix.EINVAL, "the request has been answered already")
	ErrListenerClosed = ErrClosed("listener")
	ErrNoRoom         = errno.New(unix.EINVAL, "there is no room for a completion to wait for")
)

// CheckMTU is for [verbs.ConnParams.MTU], at an end that can have up to most, or 0 if its transport has no path MTU.
func CheckMTU(mtu, most int) error {
	switch {
	case mtu == 0:
		return nil
	case most == 0:
		return errno.New(unix.EOPNOTSUPP, "iWARP has no path MTU, since TCP chooses its segments")
	case mtu < 256 || mtu > 4096 || mtu&(mtu-1) != 0:
		return errno.Errorf(unix.EINVAL, "a path MTU is 256, 512, 1024, 2048 or 4096, not %d", mtu)
	case mtu > most:
		return errno.Errorf(unix.EOPNOTSUPP, "the path MTU cannot be %d: the most that this end's link carries is %d", mtu, most)
	}
	return nil
}
