package verbs

import "github.com/krpingd/krpingd/verbs/internal/seal"

// A Buffer is memory that a device may pin.
type Buffer interface {
	// Bytes returns the memory, which is valid until Close.
	Bytes() []byte
	// Close frees the memory. Close the regions over it first.
	Close() error

	seal.Interface
}

// A PD is a protection domain. Its keys work only on its own QPs.
type PD interface {
	// Register makes a region over memory, which is all or part of a [Buffer].
	Register(memory []byte, access Access) (MR, error)
	// RegisterGPU makes a region over a part of a GPU's buffer. Work never sends such memory inline, and no window
	// may be bound to it. A software device gives EOPNOTSUPP.
	RegisterGPU(buffer GPUBuffer, part []byte, access Access, mapping GPUMapping) (MR, error)
	// TakesDMABuf reports whether the device, its driver and rdma-core can register a dma-buf. It needs no GPU.
	TakesDMABuf() bool
	// CreateFastMR makes a slot that [OpFastRegister] fills with up to maxSize bytes.
	CreateFastMR(maxSize int) (KeySlot, error)
	// CreateWindow makes a slot that [OpBind] fills with part of an MR. A bound window has no
	// local use, and serves only the peer of the QP that bound it (type 2). Once that QP is closed,
	// it may be good only for closing.
	CreateWindow() (KeySlot, error)
	// LocalDMAKey returns a key that lets local work use any [Buffer], and a peer none.
	LocalDMAKey() (Key, error)
	// CreateSRQ makes a receive queue that QPs can share.
	CreateSRQ(depth, maxSGEs int) (SRQ, error)
	// Close frees the domain, which must be empty.
	Close() error

	seal.Interface
}

// An MR is a memory region: registered once, valid until closed, and never invalidated by work.
type MR interface {
	// LocalKey is the key for an [SGE] within the region.
	LocalKey() Key
	// Remote tells how a peer names the first byte of the region.
	Remote() Remote
	// Close ends all access through the region. No window may be bound to it.
	Close() error

	seal.Interface
}

// A KeySlot is a fast-registration region or a window: a key index that work requests make
// valid and invalid again. It starts invalid.
type KeySlot interface {
	// Key returns the slot's index with its first tag. Make each later key with [Key.Next].
	Key() Key
	// Close frees the slot, valid or not.
	Close() error

	seal.Interface
}

// A Key is an lkey, an rkey or an STag: a 24-bit index above an 8-bit tag.
type Key uint32

// Next returns the key with the same index and the following tag.
func (k Key) Next() Key { return k&^0xff | (k+1)&0xff }

// Remote names memory as a peer does.
type Remote struct {
	Addr uint64
	Key  Key
}

// Add returns the name of the byte that lies offset further on.
func (r Remote) Add(offset int) Remote {
	return Remote{Addr: r.Addr + uint64(offset), Key: r.Key}
}

// Access is a set of rights to memory. Local work may always read it.
type Access uint8

// The rights to memory. RemoteWrite and RemoteAtomic need LocalWrite too.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	Bindable // windows may be bound to the region
	// RelaxedOrdering is no right. It lets a NIC place a region's bytes in any order, which on some
	// machines it needs for its full rate. It does not go with [QP.AwaitByte].
	RelaxedOrdering
	RemoteAtomic
)
