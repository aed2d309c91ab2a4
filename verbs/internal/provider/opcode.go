package provider

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// An OpInfo says what an opcode needs and does. Work for a send queue is either a transfer or a
// change of a key. The order of the opcodes means nothing.
type OpInfo struct {
	// Needs is the features without which a device refuses it.
	Needs verbs.Features
	// LocalAccess and RemoteAccess are the rights that it needs to the memory on each side.
	LocalAccess, RemoteAccess verbs.Access
	// OneSGE says that it takes exactly one SGE, which is not empty.
	OneSGE bool

	// IsTransfer says that it goes to the peer.
	IsTransfer bool
	// HasResponse says that the peer answers with data, so it counts against the ORD, and a fence waits for it.
	HasResponse bool
	// UsesReceive says that it completes the peer's oldest receive.
	UsesReceive bool
	// HasImmediate says that it carries [verbs.SendRequest.Immediate].
	HasImmediate bool

	// IsAtomic says that it changes one word of [AtomicLen] bytes.
	IsAtomic bool

	// ChangesKey says that it is carried out on this side, on Remote.Key.
	ChangesKey bool
	// GrantsKey says that the change makes the key valid.
	GrantsKey bool
}

// opcodes has a row for every value, so that a look-up needs no check.
var opcodes = [256]OpInfo{
	verbs.OpSend:           {IsTransfer: true, UsesReceive: true},
	verbs.OpSendInvalidate: {IsTransfer: true, UsesReceive: true, Needs: verbs.SendInvalidation},
	verbs.OpWrite:          {IsTransfer: true, RemoteAccess: verbs.RemoteWrite},
	verbs.OpWriteImmediate: {
		IsTransfer: true, RemoteAccess: verbs.RemoteWrite, UsesReceive: true, HasImmediate: true, Needs: verbs.ImmediateData,
	},
	verbs.OpRead: {IsTransfer: true, HasResponse: true, LocalAccess: verbs.LocalWrite, RemoteAccess: verbs.RemoteRead},
	verbs.OpReadInvalidate: {
		IsTransfer: true, HasResponse: true, LocalAccess: verbs.LocalWrite, RemoteAccess: verbs.RemoteRead,
		OneSGE: true, Needs: verbs.ReadInvalidation,
	},
	verbs.OpFastRegister:  {ChangesKey: true, GrantsKey: true, OneSGE: true, Needs: verbs.FastRegistration},
	verbs.OpBind:          {ChangesKey: true, GrantsKey: true, OneSGE: true, Needs: verbs.MemoryWindows},
	verbs.OpInvalidate:    {ChangesKey: true, Needs: verbs.Invalidation},
	verbs.OpRecv:          {LocalAccess: verbs.LocalWrite},
	verbs.OpSendImmediate: {IsTransfer: true, UsesReceive: true, HasImmediate: true, Needs: verbs.ImmediateData},
	verbs.OpCompareSwap:   atomicOp,
	verbs.OpFetchAdd:      atomicOp,
}

// AtomicLen is the size of the word of an atomic operation.
const AtomicLen = 8

var atomicOp = OpInfo{
	IsTransfer: true, HasResponse: true, IsAtomic: true, LocalAccess: verbs.LocalWrite, RemoteAccess: verbs.RemoteAtomic,
	OneSGE: true, Needs: verbs.Atomics,
}

// Op returns the row of an opcode, which the caller must not change. It is all zeros for a value that is none.
func Op(op verbs.Opcode) *OpInfo { return &opcodes[op] }

// IsPostable reports whether a send queue can take the opcode.
func (o *OpInfo) IsPostable() bool { return o.IsTransfer || o.ChangesKey }

// FillsLocal reports whether the work's success means that data has come into its local memory.
func (o *OpInfo) FillsLocal() bool { return o.LocalAccess&verbs.LocalWrite != 0 }

// CheckShape returns an EINVAL for a request that no device could make sense of.
func CheckShape(request *verbs.SendRequest) error {
	switch op := Op(request.Op); {
	case !op.IsPostable():
		return errno.Errorf(unix.EINVAL, "a send queue cannot do %v", request.Op)
	case op.OneSGE && (len(request.Local) != 1 || len(request.Local[0].Bytes) == 0):
		return errno.Errorf(unix.EINVAL, "%v needs exactly one SGE, not empty", request.Op)
	case op.IsAtomic && len(request.Local[0].Bytes) != AtomicLen:
		return errno.Errorf(unix.EINVAL, "%v needs an SGE of %d bytes", request.Op, AtomicLen)
	}
	return nil
}

// CheckDatagram returns an EINVAL for work of some length that does not fit a datagram.
func CheckDatagram(op verbs.Opcode, length, mtu int) error {
	if op != verbs.OpSend && op != verbs.OpSendImmediate {
		return errno.Errorf(unix.EINVAL, "a datagram QP cannot do %v", op)
	}
	return CheckRange("datagram size", length, 0, mtu)
}

// ErrUnimplemented is the EOPNOTSUPP of a transport that has no way to send an opcode.
func ErrUnimplemented(op verbs.Opcode) error {
	return errno.Errorf(unix.EOPNOTSUPP, "the device cannot do %v", op)
}
