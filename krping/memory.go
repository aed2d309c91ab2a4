package krping

import (
	"fmt"
	"os"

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

// openMemory allocates the buffers, and registers them as the memory mode says.
func (e *endpoint) openMemory() error {
	messages, err := e.alloc(2 * messageSize)
	if err != nil {
		return err
	}
	mr, err := e.register(messages, verbs.LocalWrite)
	if err != nil {
		return err
	}
	e.inbox = verbs.SGE{Bytes: messages[:messageSize], Key: mr.LocalKey()}
	e.outbox = verbs.SGE{Bytes: messages[messageSize:], Key: mr.LocalKey()}
	if e.config.kind() != Ping {
		return nil
	}

	rights := []verbs.Access{e.info.ReadSinkAccess}
	if e.config.role == Client {
		rights = []verbs.Access{verbs.RemoteRead, verbs.LocalWrite | verbs.RemoteWrite}
	}
	size := e.config.size
	all, err := e.alloc(len(rights) * size)
	if err != nil {
		return err
	}
	var allRights verbs.Access
	var buffers []*dataBuffer
	e.data = make([]dataBuffer, len(rights))
	for i, access := range rights {
		e.data[i] = dataBuffer{
			local:  verbs.SGE{Bytes: all[i*size:][:size]},
			remote: verbs.Remote{Addr: fastRegBase + uint64(i*size)}, access: access,
		}
		allRights, buffers = allRights|access, append(buffers, &e.data[i])
	}

	switch {
	case e.mode == FastReg:
		return e.openFastMR(size)
	case e.mode == DMA:
		return e.registerTogether(all, allRights, buffers...)
	case e.mode == Window && e.config.role == Client:
		if err := e.registerTogether(all, verbs.LocalWrite|verbs.Bindable, buffers...); err != nil {
			return err
		}
		return e.openSlot(e.pd.CreateWindow())
	}
	// A server advertises nothing, so it has no use for a window.
	for _, b := range buffers {
		if err := e.registerTogether(b.local.Bytes, b.access, b); err != nil {
			return err
		}
	}
	return nil
}

func (e *endpoint) alloc(size int) ([]byte, error) {
	buffer, err := e.device.Alloc(size)
	if err != nil {
		return nil, err
	}
	e.owned = append(e.owned, buffer)
	return buffer.Bytes(), nil
}

func (e *endpoint) register(memory []byte, access verbs.Access) (verbs.MR, error) {
	mr, err := e.pd.Register(memory, access)
	if err == nil {
		e.owned = append(e.owned, mr)
	}
	return mr, err
}

// registerTogether makes one region of memory, which the buffers fill in order.
func (e *endpoint) registerTogether(memory []byte, access verbs.Access, buffers ...*dataBuffer) error {
	mr, err := e.register(memory, access)
	if err != nil {
		return err
	}
	remote := mr.Remote()
	for _, b := range buffers {
		b.local.Key, b.remote, remote = mr.LocalKey(), remote, remote.Add(len(b.local.Bytes))
	}
	return nil
}

func (e *endpoint) openFastMR(size int) error {
	if err := e.openSlot(e.pd.CreateFastMR(size)); err != nil {
		return err
	}
	pages := (size + os.Getpagesize() - 1) / os.Getpagesize()
	e.trace(fmt.Sprintf("krping: reg rkey %#x page_list_len %d", e.slot.key, pages))
	return nil
}

func (e *endpoint) openSlot(slot verbs.KeySlot, err error) error {
	if err == nil {
		e.owned, e.slot.key = append(e.owned, slot), slot.Key()
	}
	return err
}

// rekey queues the work that gives b a new key, in the modes that do so, and returns b with the
// keys that it then has.
func (e *endpoint) rekey(b dataBuffer, invalidateFirst bool) dataBuffer {
	if e.slot.key == 0 {
		return b
	}
	if invalidateFirst {
		e.invalidate(0)
	}
	e.slot = keySlot{key: e.slot.key.Next(), valid: true}
	b.remote.Key = e.slot.key
	request := verbs.SendRequest{Op: verbs.OpBind, Flags: verbs.Unsignaled, Remote: b.remote, Access: b.access}
	if e.mode == FastReg {
		request.Op, b.local.Key = verbs.OpFastRegister, e.slot.key
		e.traceRegistration(b, invalidateFirst)
	}
	e.queue(request, b.local)
	return b
}

func (e *endpoint) invalidate(flags verbs.SendFlags) {
	e.queue(verbs.SendRequest{
		Op: verbs.OpInvalidate, Flags: verbs.Unsignaled | flags, Remote: verbs.Remote{Key: e.slot.key},
	}, verbs.SGE{})
	e.slot.valid = false
}

func (e *endpoint) traceRegistration(b dataBuffer, invalidated bool) {
	if !e.tracing() {
		return
	}
	postInv := 0
	if invalidated {
		postInv = 1
	}
	e.trace(fmt.Sprintf("krping: post_inv = %d, reg_mr new rkey %#x pgsz %d len %d iova_start %x",
		postInv, b.remote.Key, os.Getpagesize(), len(b.local.Bytes), b.remote.Addr))
}
