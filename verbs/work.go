package verbs

import "strconv"

// An SGE (scatter/gather element) is local memory and the key that covers it.
type SGE struct {
	Bytes []byte
	Key   Key
}

// A SendRequest is work for a send queue.
type SendRequest struct {
	// ID comes back in the completion.
	ID    uint64
	Op    Opcode
	Flags SendFlags
	// Access is the rights that OpFastRegister or OpBind grants.
	Access Access
	// Immediate is what OpWriteImmediate or OpSendImmediate carries, in the order of the wire.
	Immediate [4]byte
	// Local is the memory on this side. The list itself is copied by the post.
	Local []SGE
	// Remote has the meaning that Op gives it.
	Remote Remote
	// CompareAdd and Swap are the operands of an atomic operation.
	CompareAdd, Swap uint64
}

// A RecvRequest is memory for one incoming Send.
type RecvRequest struct {
	// ID comes back in the completion.
	ID uint64
	// Local is filled in order. The list itself is copied by the post.
	Local []SGE
}

// Opcode is a kind of work.
type Opcode uint8

const (
	// OpSend delivers Local into the peer's oldest receive.
	OpSend Opcode = iota + 1
	// OpSendInvalidate is OpSend that also invalidates the peer's Remote.Key.
	OpSendInvalidate
	// OpWrite copies Local to the peer's memory at Remote.
	OpWrite
	// OpWriteImmediate is OpWrite that also completes the peer's oldest receive, whose memory it
	// leaves alone.
	OpWriteImmediate
	// OpRead copies the peer's memory at Remote to Local.
	OpRead
	// OpReadInvalidate is OpRead that then invalidates the key of its one Local element.
	OpReadInvalidate
	// OpFastRegister makes Remote.Key, of an invalid fast-registration slot, valid for the bytes
	// of its one Local element, whose key is unused. A peer finds them at Remote.Addr.
	OpFastRegister
	// OpBind makes Remote.Key, of an invalid window, valid for its one Local element, which lies
	// in a Bindable MR. A peer finds the bytes at the address that they have in the MR.
	OpBind
	// OpInvalidate makes this side's Remote.Key invalid.
	OpInvalidate
	// OpRecv appears only in completions.
	OpRecv
	// OpSendImmediate is OpSend that also carries Immediate.
	OpSendImmediate
	// OpCompareSwap replaces the peer's 8 aligned bytes at Remote with Swap, if they are CompareAdd. What
	// they were comes into its one Local element, of 8 bytes. Each host has the number in its own byte order.
	OpCompareSwap
	// OpFetchAdd is the same, but adds CompareAdd.
	OpFetchAdd
)

// String returns the name of the operation.
func (o Opcode) String() string {
	return nameOf(uint8(o), "", "Send", "Send with Invalidate", "RDMA Write", "RDMA Write with Immediate", "RDMA Read",
		"RDMA Read with Invalidate", "fast registration", "window bind", "local invalidation", "receive", "Send with Immediate",
		"Compare and Swap", "Fetch and Add")
}

// SendFlags modify a SendRequest.
type SendFlags uint8

const (
	// Unsignaled work gives a completion only if it fails. It may hold its place in the queue
	// until later work has completed.
	Unsignaled SendFlags = 1 << iota
	// Fence makes work wait until all earlier Reads have ended.
	Fence
	// More promises that work without this flag follows soon. Until then, or for 200 ms, the provider
	// may hold back a packet that is not full.
	More
)

// A Completion reports finished work. Unless Status is Success, only ID, QP and Status are valid.
type Completion struct {
	ID uint64
	// QP is the [QP.Number] of the queue pair.
	QP     uint32
	Status Status
	Op     Opcode
	// Length is the number of bytes received or read.
	Length int
	// Invalidated is the key that a received Send invalidated, or 0.
	Invalidated Key
	// HasImmediate marks a receive that an OpWriteImmediate of Length bytes completed.
	HasImmediate bool
	// SendImmediate marks one that an OpSendImmediate filled.
	SendImmediate bool
	Immediate     [4]byte
	// SourceLID and SourceQPN tell who sent a datagram.
	SourceLID uint16
	SourceQPN uint32
}

// Status is how work ended. The numbers are those of rdma-core.
type Status uint8

// The ways in which work ends.
const (
	Success              Status = 0
	LocalLengthError     Status = 1 // the message was longer than the receive
	LocalOperationError  Status = 2
	LocalProtectionError Status = 4 // a local key was wrong, or did not cover the memory
	Flushed              Status = 5 // the connection ended first
	BindError            Status = 6 // a bind, fast registration or invalidation was not allowed
	BadResponse          Status = 7
	LocalAccessError     Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetriesExceeded      Status = 12
	RNRRetriesExceeded   Status = 13
)

// String describes the status.
func (s Status) String() string {
	return nameOf(uint8(s), "success", "local length error", "local operation error", "",
		"local protection error", "flushed", "memory management error", "bad response",
		"local access error", "remote invalid request", "remote access error",
		"remote operation error", "transport retries exceeded", "receiver-not-ready retries exceeded")
}

func nameOf(value uint8, names ...string) string {
	if int(value) < len(names) && names[value] != "" {
		return names[value]
	}
	return "code " + strconv.Itoa(int(value))
}
