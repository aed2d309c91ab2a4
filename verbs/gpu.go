package verbs

import (
	"errors"

	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A GPU allocates memory that a NIC can reach and the CPU cannot. Package verbs/gpu opens one.
type GPU interface {
	// Info describes the GPU.
	Info() GPUInfo
	// Alloc returns size zeroed bytes of the GPU's memory.
	Alloc(size int) (GPUBuffer, error)
	// Close gives the GPU back. Close its buffers first.
	Close() error

	seal.Interface
}

// GPUInfo describes a GPU.
type GPUInfo struct {
	// Index is the GPU's number in its library, which CUDA_VISIBLE_DEVICES can change. Address is its PCI address.
	Index         int
	Address, Name string
	// Library is "CUDA" or "ROCm".
	Library string
	// Memory is the size of its memory, in bytes.
	Memory uint64
	// HasGPUDirect is false for a GPU whose memory no NIC can reach, by design.
	HasGPUDirect bool
	// NoDMABuf says why the GPU cannot export its memory as a dma-buf. It is empty if it can.
	NoDMABuf string
}

// A GPUBuffer is memory of a GPU, with a staging area of the same size in host memory.
//
// Bytes returns the staging area. A part of that area stands for the same part of the GPU's memory, in the methods below,
// in [PD.RegisterGPU], and in an [SGE] that has the key of such a region. The NIC uses only the GPU's memory, and data
// moves between the two only in CopyIn and CopyOut. The staging area takes no memory until it is touched.
type GPUBuffer interface {
	Buffer
	// GPU describes the GPU that has the memory.
	GPU() GPUInfo
	// CopyIn copies a part of the staging area into the GPU, and returns when a NIC can read it there.
	CopyIn(part []byte) error
	// CopyOut copies from the GPU to a part of the staging area.
	CopyOut(part []byte) error
	// Address returns the address that a part has in the GPU. The CPU must never use that address.
	Address(part []byte) (uint64, error)
	// Export returns a dma-buf that covers a part, and the place of the part in it. The caller must close the descriptor.
	Export(part []byte) (descriptor int, offset uint64, err error)
}

// A GPUMapping says how a NIC gets at the memory of a GPU.
type GPUMapping uint8

const (
	// AnyMapping prefers a dma-buf, and falls back to peer memory.
	AnyMapping GPUMapping = iota
	// PeerMemory registers the GPU's address, which needs a module such as nvidia_peermem.
	PeerMemory
	// DMABuf registers a descriptor that the GPU's driver has exported.
	DMABuf
)

// ErrNoGPUDirect matches the error of [PD.RegisterGPU] if the NIC cannot reach the GPU's memory.
var ErrNoGPUDirect = errors.New("GPUDirect does not work")
