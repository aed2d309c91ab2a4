package harness

import (
	"cmp"

	"github.com/krpingd/krpingd/verbs"
)

// GPUMemory is the buffers that one end of a test has on a GPU. A test works on their staging areas, and copies
// a part in after it has filled that part, and out before it looks at it. With a nil GPUMemory, the copies do nothing.
type GPUMemory struct {
	GPU     verbs.GPU
	Mapping verbs.GPUMapping
	buffers []verbs.GPUBuffer
}

// Alloc returns the staging area of a new buffer, which the scope frees.
func (m *GPUMemory) Alloc(scope *Scope, size int) ([]byte, error) {
	buffer, err := m.GPU.Alloc(size)
	if err != nil {
		return nil, err
	}
	scope.Add(buffer.Close)
	m.buffers = append(m.buffers, buffer)
	return buffer.Bytes(), nil
}

// BufferOf returns the buffer that a part belongs to, or nil if the part is host memory.
func (m *GPUMemory) BufferOf(part []byte) verbs.GPUBuffer {
	if m == nil {
		return nil
	}
	for _, buffer := range m.buffers {
		if _, err := buffer.Address(part); err == nil {
			return buffer
		}
	}
	return nil
}

// Register makes a region over memory of either kind.
func (m *GPUMemory) Register(pd verbs.PD, part []byte, access verbs.Access) (verbs.MR, error) {
	if buffer := m.BufferOf(part); buffer != nil {
		return pd.RegisterGPU(buffer, part, access, m.Mapping)
	}
	return pd.Register(part, access)
}

// CopyIn puts parts into the GPU. It passes over those that are host memory.
func (m *GPUMemory) CopyIn(parts ...[]byte) (err error) {
	for _, part := range parts {
		if buffer := m.BufferOf(part); buffer != nil {
			err = cmp.Or(err, buffer.CopyIn(part))
		}
	}
	return err
}

// CopyOut fetches a part from the GPU, unless it is host memory.
func (m *GPUMemory) CopyOut(part []byte) error {
	if buffer := m.BufferOf(part); buffer != nil {
		return buffer.CopyOut(part)
	}
	return nil
}
