package kdapl

import (
	"fmt"

	"github.com/krpingd/krpingd/verbs"
)

// An Event is something that has happened. Its Number says which other fields are set.
type Event struct {
	Number EventNumber
	// EP is that of a DTO, a bind or a connection event.
	EP *EP

	// Cookie is that of a DTO, a bind or a software event.
	Cookie uint64
	Status Status
	Op     Op
	// Length is the number of bytes that a DTO moved, if it succeeded.
	Length int
	RMR    *RMR
	// HasImmediate marks a receive that the peer's [EP.PostWriteImmediate] completed.
	HasImmediate bool
	Immediate    [4]byte

	// CR is that of a [ConnectionRequest].
	CR *CR
	// PrivateData is the peer's acceptance or rejection, on the active side. It may be padded with zeros.
	PrivateData []byte

	// EVD or SRQ is what an async event is about.
	EVD *EVD
	SRQ *SRQ

	// Err is the cause of a failed or flushed DTO, of the end of a connection, or of an async error.
	Err error
}

// EventNumber is a kind of event.
type EventNumber uint32

// The kinds of event.
const (
	DTOCompletion     EventNumber = 0x00001
	RMRBindCompletion EventNumber = 0x01001
	ConnectionRequest EventNumber = 0x02001

	ConnectionEstablished     EventNumber = 0x04001
	ConnectionPeerRejected    EventNumber = 0x04002
	ConnectionNonPeerRejected EventNumber = 0x04003 // nobody listens
	ConnectionAcceptError     EventNumber = 0x04004
	ConnectionDisconnected    EventNumber = 0x04005
	ConnectionBroken          EventNumber = 0x04006
	ConnectionTimedOut        EventNumber = 0x04007
	ConnectionUnreachable     EventNumber = 0x04008

	EVDOverflow    EventNumber = 0x08001
	IACatastrophic EventNumber = 0x08002 // a service point or an EVD has lost its device
	// SRQLowWatermark has the number that DAT gives to a provider's own async events.
	SRQLowWatermark EventNumber = 0x08005

	SoftwareEvent EventNumber = 0x10001
)

// String returns the name of the constant in C.
func (n EventNumber) String() string {
	switch uint32(n) >> 12 {
	case 0:
		return n.nameIn("DTO_COMPLETION_EVENT")
	case 1:
		return n.nameIn("RMR_BIND_COMPLETION_EVENT")
	case 2:
		return n.nameIn("CONNECTION_REQUEST_EVENT")
	case 4:
		return n.nameIn(`CONNECTION_EVENT_* ESTABLISHED PEER_REJECTED NON_PEER_REJECTED ACCEPT_COMPLETION_ERROR
			DISCONNECTED BROKEN TIMED_OUT UNREACHABLE`)
	case 8:
		return n.nameIn("ASYNC_ERROR_* EVD_OVERFLOW IA_CATASTROPHIC EP_BROKEN TIMED_OUT PROVIDER_INTERNAL_ERROR")
	case 0x10:
		return n.nameIn("SOFTWARE_EVENT")
	default:
		return fmt.Sprintf("DAT_UNKNOWN_%#x", uint32(n))
	}
}

func (n EventNumber) nameIn(table string) string { return nameAt(table, int((n-1)&0xfff)) }

// Op is a kind of DTO (data transfer operation).
type Op uint8

// The kinds of DTO.
const (
	OpSend Op = iota
	OpRecv
	OpRead
	OpWrite
)

// String names the operation.
func (o Op) String() string { return o.verb().String() }

func (o Op) verb() verbs.Opcode {
	return [...]verbs.Opcode{verbs.OpSend, verbs.OpRecv, verbs.OpRead, verbs.OpWrite, 0}[min(o, OpWrite+1)]
}

// Status is how a DTO or a bind ended. Any failure but a flush breaks the connection.
type Status uint8

// The ways in which a DTO or a bind ends.
const (
	DTOSuccess          Status = 0
	DTOFlushed          Status = 1
	DTOLocalLength      Status = 2
	DTOLocalEP          Status = 3
	DTOLocalProtection  Status = 4
	DTOBadResponse      Status = 5
	DTORemoteAccess     Status = 6
	DTORemoteResponder  Status = 7
	DTOTransport        Status = 8
	DTOReceiverNotReady Status = 9
	RMROperationFailed  Status = 11
)

// String returns the name of the constant in C.
func (s Status) String() string {
	return nameAt(`DTO_SUCCESS DTO_ERR_* FLUSHED LOCAL_LENGTH LOCAL_EP LOCAL_PROTECTION BAD_RESPONSE REMOTE_ACCESS
		REMOTE_RESPONDER TRANSPORT RECEIVER_NOT_READY PARTIAL_PACKET * RMR_OPERATION_FAILED`, int(s))
}

func statusOf(status verbs.Status) Status {
	switch status {
	case verbs.Success:
		return DTOSuccess
	case verbs.Flushed:
		return DTOFlushed
	case verbs.LocalLengthError:
		return DTOLocalLength
	case verbs.LocalProtectionError, verbs.LocalAccessError:
		return DTOLocalProtection
	case verbs.BadResponse:
		return DTOBadResponse
	case verbs.RemoteAccessError:
		return DTORemoteAccess
	case verbs.RemoteInvalidRequest, verbs.RemoteOperationError:
		return DTORemoteResponder
	case verbs.RetriesExceeded:
		return DTOTransport
	case verbs.RNRRetriesExceeded:
		return DTOReceiverNotReady
	case verbs.BindError:
		return RMROperationFailed
	case verbs.LocalOperationError:
		fallthrough
	default: // a NIC has more statuses than verbs names
		return DTOLocalEP
	}
}
