package verbs

import (
	"strings"
)

// Features is a set of optional abilities.
type Features uint32

// The optional abilities of a device.
const (
	FastRegistration   Features = 1 << iota // [PD.CreateFastMR] and [OpFastRegister]
	MemoryWindows                           // [PD.CreateWindow] and [OpBind]
	Invalidation                            // [OpInvalidate] and [OpSendInvalidate]
	ReadInvalidation                        // [OpReadInvalidate]
	LocalDMAKey                             // [PD.LocalDMAKey]
	SharedReceiveQueue                      // [PD.CreateSRQ]
	MPACRC                                  // [ConnParams.CRC]
	ImmediateData                           // [OpWriteImmediate] and [OpSendImmediate]
	SendInvalidation                        // [OpSendInvalidate] alone, which a device with Invalidation has too
	Atomics                                 // [OpCompareSwap] and [OpFetchAdd]
	ManualConnect                           // [QP.Prepare] and [QP.ConnectTo]
	Datagrams                               // [QPConfig.Datagram]
)

// Has reports whether f includes all of wanted.
func (f Features) Has(wanted Features) bool { return f&wanted == wanted }

// String lists the features by name, with commas between.
func (f Features) String() string {
	var names []string
	for bit, name := range []string{
		"fast-registration", "memory-windows", "invalidation", "read-invalidation",
		"local-dma-key", "shared-receive-queue", "mpa-crc", "immediate-data", "send-invalidation",
		"atomics", "manual-connect", "datagrams",
	} {
		if f.Has(1 << bit) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ",")
}
