package kdapl

import (
	"fmt"
	"strings"
)

// A Code is a DAT 1.2 return code: the error bit, a type in the upper half and a subtype in the
// lower. Under [errors.Is] one of the constants matches its type with any subtype, and a value such
// as Code(0x8007002e) matches only itself.
type Code uint32

// The types of error.
const (
	ErrAbort                     Code = 0x80010000
	ErrConnQualInUse             Code = 0x80020000
	ErrInsufficientResources     Code = 0x80030000
	ErrInternal                  Code = 0x80040000
	ErrInvalidHandle             Code = 0x80050000
	ErrInvalidParameter          Code = 0x80060000
	ErrInvalidState              Code = 0x80070000
	ErrLength                    Code = 0x80080000
	ErrModelNotSupported         Code = 0x80090000
	ErrProviderNotFound          Code = 0x800a0000
	ErrPrivilegesViolation       Code = 0x800b0000
	ErrProtectionViolation       Code = 0x800c0000
	ErrQueueEmpty                Code = 0x800d0000
	ErrQueueFull                 Code = 0x800e0000
	ErrTimeoutExpired            Code = 0x800f0000
	ErrProviderAlreadyRegistered Code = 0x80100000
	ErrProviderInUse             Code = 0x80110000
	ErrInvalidAddress            Code = 0x80120000
	ErrInterruptedCall           Code = 0x80130000
	ErrConnQualUnavailable       Code = 0x80140000
	ErrNotImplemented            Code = 0x8fff0000
)

const (
	typeMask    Code = 0x3fff0000
	subtypeMask Code = 0xffff
)

// The codes with a subtype that this package gives.
const (
	noMemory = ErrInsufficientResources | 0x02
	noEP     = ErrInsufficientResources | 0x04
	noEVD    = ErrInsufficientResources | 0x05
	noPZ     = ErrInsufficientResources | 0x06
	noRegion = ErrInsufficientResources | 0x07
	noSRQ    = ErrInsufficientResources | 0x0a

	badIA         = ErrInvalidHandle | 0x0b
	badEP         = ErrInvalidHandle | 0x0c
	badLMR        = ErrInvalidHandle | 0x0d
	badRMR        = ErrInvalidHandle | 0x0e
	badPZ         = ErrInvalidHandle | 0x0f
	badPSP        = ErrInvalidHandle | 0x10
	badRSP        = ErrInvalidHandle | 0x11
	badCR         = ErrInvalidHandle | 0x12
	badCREVD      = ErrInvalidHandle | 0x14
	badRequestEVD = ErrInvalidHandle | 0x15
	badRecvEVD    = ErrInvalidHandle | 0x16
	badConnectEVD = ErrInvalidHandle | 0x17
	badSRQ        = ErrInvalidHandle | 0x19

	epUnconnected       = ErrInvalidState | 0x2e
	epActivePending     = ErrInvalidState | 0x2f
	epPassivePending    = ErrInvalidState | 0x30
	epTentativePending  = ErrInvalidState | 0x31
	epConnected         = ErrInvalidState | 0x32
	epDisconnected      = ErrInvalidState | 0x33
	epReserved          = ErrInvalidState | 0x34
	epCompletionPending = ErrInvalidState | 0x35
	epDisconnectPending = ErrInvalidState | 0x36
	epNotReady          = ErrInvalidState | 0x38
	evdInUse            = ErrInvalidState | 0x49
	iaInUse             = ErrInvalidState | 0x4f
	pzInUse             = ErrInvalidState | 0x52
	srqInUse            = ErrInvalidState | 0x56

	// Each is followed by those for a receive, an RDMA Read and an RDMA Write.
	privilegesRead = ErrPrivilegesViolation | 0x57
	protectionRead = ErrProtectionViolation | 0x5b

	addressUnsupported = ErrInvalidAddress | 0x5f
	addressUnreachable = ErrInvalidAddress | 0x60
	addressMalformed   = ErrInvalidAddress | 0x61
	nameNotRegistered  = ErrProviderNotFound | 0x62
)

// badArgument counts from 1, in the C call.
func badArgument(position int) Code { return ErrInvalidParameter | Code(0x23+position) }

// Error gives the names of the type and the subtype.
func (c Code) Error() string {
	major, minor := c.names()
	return strings.TrimSpace(major + " " + minor)
}

// Is reports whether target is c, or the type of c.
func (c Code) Is(target error) bool {
	code, ok := target.(Code)
	return ok && (code == c || code == c&^subtypeMask)
}

const typeNames = `SUCCESS ABORT CONN_QUAL_IN_USE INSUFFICIENT_RESOURCES INTERNAL_ERROR INVALID_HANDLE
	INVALID_PARAMETER INVALID_STATE LENGTH_ERROR MODEL_NOT_SUPPORTED PROVIDER_NOT_FOUND PRIVILEGES_VIOLATION
	PROTECTION_VIOLATION QUEUE_EMPTY QUEUE_FULL TIMEOUT_EXPIRED PROVIDER_ALREADY_REGISTERED PROVIDER_IN_USE
	INVALID_ADDRESS INTERRUPTED_CALL CONN_QUAL_UNAVAILABLE`

// subtypeNames counts up from 1. A word that ends in * is the prefix of those after it.
const subtypeNames = `SUB_INTERRUPTED
	RESOURCE_* MEMORY DEVICE TEP TEVD PROTECTION_DOMAIN MEMORY_REGION ERROR_HANDLER CREDITS SRQ
	INVALID_HANDLE_* IA EP LMR RMR PZ PSP RSP CR CNO EVD_CR EVD_REQUEST EVD_RECV EVD_CONN EVD_ASYNC SRQ
	INVALID_HANDLE* 1 2 3 4 5 6 7 8 9 10
	INVALID_ARG* 1 2 3 4 5 6 7 8 9 10
	INVALID_STATE_EP_* UNCONNECTED ACTCONNPENDING PASSCONNPENDING TENTCONNPENDING CONNECTED DISCONNECTED
		RESERVED COMPLPENDING DISCPENDING PROVIDERCONTROL NOTREADY RECV_WATERMARK PZ EVD_REQUEST EVD_RECV
		EVD_CONNECT UNCONFIGURED UNCONFRESERVED UNCONFPASSIVE UNCONFTENTATIVE
	INVALID_STATE_CNO_* IN_USE DEAD
	INVALID_STATE_EVD_* OPEN ENABLED DISABLED WAITABLE UNWAITABLE IN_USE CONFIG_NOTIFY CONFIG_SOLICITED
		CONFIG_THRESHOLD WAITER ASYNC
	INVALID_STATE_* IA_IN_USE LMR_IN_USE LMR_FREE PZ_IN_USE PZ_FREE SRQ_OPERATIONAL SRQ_ERROR SRQ_IN_USE
	PRIVILEGES_* READ WRITE RDMA_READ RDMA_WRITE
	PROTECTION_* READ WRITE RDMA_READ RDMA_WRITE
	INVALID_ADDRESS_* UNSUPPORTED UNREACHABLE MALFORMED
	* NAME_NOT_REGISTERED MAJOR_NOT_FOUND MINOR_NOT_FOUND THREAD_SAFETY_NOT_FOUND`

func (c Code) names() (major, minor string) {
	major = nameAt(typeNames, int(c&typeMask>>16))
	if c&^subtypeMask == ErrNotImplemented {
		major = "DAT_NOT_IMPLEMENTED"
	}
	if subtype := int(c & subtypeMask); subtype != 0 {
		minor = nameAt(subtypeNames, subtype-1)
	}
	return major, minor
}

func nameAt(table string, index int) string {
	prefix, skip := "", index
	for word := range strings.FieldsSeq(table) {
		if stem, isPrefix := strings.CutSuffix(word, "*"); isPrefix {
			prefix = stem
			continue
		}
		if skip == 0 {
			return "DAT_" + prefix + word
		}
		skip--
	}
	return fmt.Sprintf("DAT_UNKNOWN_%#x", index)
}
