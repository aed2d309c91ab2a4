package krping

import (
	"fmt"
	"os"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs"
)

// A dataBuffer is where ping data comes from or goes to.
type dataBuffer struct {
	// local has no key in mode fastreg, where each use registers it anew.
	local  verbs.SGE
	remote verbs.Remote
	access verbs.Access
}

// A keySlot is a verbs.KeySlot as the work posted so far leaves it.
type keySlot struct {
	key   verbs.Key
	valid bool
}

// fastRegBase is the address at which a peer finds fast-registered buffers. Any would do, and
// this one tells nothing about the process.
const fastRegBase = 0x10000000

// A cacheLine is the unit in which a NIC and a CPU take memory from each other.
const cacheLine = 64

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// A memory is the PD of one end, with its buffers and their keys.
type memory struct {
	device verbs.Device
	info   verbs.DeviceInfo
	mode   MemMode
	// work takes the requests that change keys.
	work *workQueue
	log  *logger

	// gpu is nil unless the data is in a GPU.
	gpu *harness.GPUMemory

	pd       verbs.PD
	scope    harness.Scope
	reserved []byte
	// slot is the fast-registration region or the window, in the modes that have one.
	slot keySlot
}

func (m *memory) open() (err error) {
	if m.pd, err = m.device.CreatePD(); err != nil {
		return fmt.Errorf("cannot create a PD: %w", err)
	}
	m.scope.Add(m.pd.Close)
	m.log.trace("created pd " + pointer(m.pd))
	return nil
}

// reserve allocates size bytes now, and keeps them for a later alloc of that size.
func (m *memory) reserve(size int) (err error) {
	m.reserved, err = m.alloc(size)
	return err
}

// alloc returns memory for the test's data.
func (m *memory) alloc(size int) ([]byte, error) {
	if reserved := m.reserved; len(reserved) == size {
		m.reserved = nil
		return reserved, nil
	}
	if m.gpu != nil {
		return m.gpu.Alloc(&m.scope, size)
	}
	return m.allocOnHost(size)
}

func (m *memory) allocOnHost(size int) ([]byte, error) {
	buffer, err := m.device.Alloc(size)
	if err != nil {
		return nil, err
	}
	m.scope.Add(buffer.Close)
	return buffer.Bytes(), nil
}

// allocRegistered takes alloc or allocOnHost.
func (m *memory) allocRegistered(alloc func(int) ([]byte, error), size int, access verbs.Access) (_ verbs.SGE, err error) {
	var b dataBuffer
	if b.local.Bytes, err = alloc(size); err == nil {
		err = m.registerTogether(b.local.Bytes, access, &b)
	}
	return b.local, err
}

// openBuffers gives each buffer size bytes, and registers them as mode says. Their access must be set.
func (m *memory) openBuffers(size int, mode MemMode, buffers ...*dataBuffer) error {
	stride := roundUp(size, cacheLine)
	all, err := m.alloc(len(buffers) * stride)
	if err != nil {
		return err
	}
	for i, b := range buffers {
		b.local.Bytes = all[i*stride:][:size]
	}
	return m.register(all, mode, buffers...)
}

// register registers buffers of one size, which lie in all, as mode says.
func (m *memory) register(all []byte, mode MemMode, buffers ...*dataBuffer) error {
	size := len(buffers[0].local.Bytes)
	switch mode {
	case FastReg:
		for i, b := range buffers {
			b.remote.Addr = fastRegBase + uint64(i*size)
		}
		return m.openFastMR(size)
	case Window:
		if err := m.registerTogether(all, verbs.LocalWrite|verbs.Bindable, buffers...); err != nil {
			return err
		}
		return m.openSlot(m.pd.CreateWindow())
	case DMA:
		var access verbs.Access
		for _, b := range buffers {
			access |= b.access
		}
		return m.registerTogether(all, access, buffers...)
	case MR:
		for _, b := range buffers {
			if err := m.registerTogether(b.local.Bytes, b.access, b); err != nil {
				return err
			}
		}
		return nil
	}
	return fmt.Errorf("there is no mem_mode %q", mode)
}

// registerTogether makes one region of all, in which the buffers lie.
func (m *memory) registerTogether(all []byte, access verbs.Access, buffers ...*dataBuffer) error {
	mr, err := m.gpu.Register(m.pd, all, access)
	if err != nil {
		return err
	}
	m.scope.Add(mr.Close)
	for _, b := range buffers {
		b.local.Key, b.remote = mr.LocalKey(), mr.Remote().Add(cap(all)-cap(b.local.Bytes))
	}
	return nil
}

func (m *memory) openFastMR(size int) error {
	if err := m.openSlot(m.pd.CreateFastMR(size)); err != nil {
		return err
	}
	pages := (size + os.Getpagesize() - 1) / os.Getpagesize()
	m.log.trace(fmt.Sprintf("krping: reg rkey %#x page_list_len %d", m.slot.key, pages))
	return nil
}

func (m *memory) openSlot(slot verbs.KeySlot, err error) error {
	if err == nil {
		m.scope.Add(slot.Close)
		m.slot.key = slot.Key()
	}
	return err
}

// rekey queues the work that gives b a new key, in the modes that do so, and returns b with the
// keys that it then has.
func (m *memory) rekey(b dataBuffer, invalidateFirst bool) dataBuffer {
	if m.slot.key == 0 {
		return b
	}
	if invalidateFirst {
		m.invalidate(verbs.Unsignaled)
	}
	m.slot = keySlot{key: m.slot.key.Next(), valid: true}
	b.remote.Key = m.slot.key
	request := verbs.SendRequest{Op: verbs.OpBind, Flags: verbs.Unsignaled, Remote: b.remote, Access: b.access}
	if m.mode == FastReg {
		request.Op, b.local.Key = verbs.OpFastRegister, m.slot.key
		m.traceRegistration(b, invalidateFirst)
	}
	m.work.queue(request, b.local)
	return b
}

// invalidate queues the work that takes the slot's key away.
func (m *memory) invalidate(flags verbs.SendFlags) {
	m.work.queue(verbs.SendRequest{Op: verbs.OpInvalidate, Flags: flags, Remote: verbs.Remote{Key: m.slot.key}}, verbs.SGE{})
	m.slot.valid = false
}

func (m *memory) traceRegistration(b dataBuffer, invalidated bool) {
	if !m.log.tracing() {
		return
	}
	postInv := 0
	if invalidated {
		postInv = 1
	}
	m.log.trace(fmt.Sprintf("krping: post_inv = %d, reg_mr new rkey %#x pgsz %d len %d iova_start %x",
		postInv, b.remote.Key, os.Getpagesize(), len(b.local.Bytes), b.remote.Addr))
}
