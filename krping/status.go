package krping

import (
	"net/netip"

	"github.com/krpingd/krpingd/verbs"
)

// Status is a snapshot of a test. After Run has returned, it is final.
type Status struct {
	Role     Role
	Kind     Kind
	Size     int
	MemMode  MemMode
	Validate bool

	// Connected is false while a server listens or a client connects.
	Connected bool
	// Device, Local and Peer are empty until they are known.
	Device      string
	Local, Peer netip.AddrPort

	// Iterations counts the pings that have completed.
	Iterations uint64
	Counters   Counters
}

// Counters count the work that this end posted and that has completed.
type Counters struct {
	SendBytes, SendMsgs   uint64
	RecvBytes, RecvMsgs   uint64
	WriteBytes, WriteMsgs uint64
	ReadBytes, ReadMsgs   uint64
}

// Status may be called at any time, from any goroutine.
func (t *Test) Status() Status {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.status
}

func (t *Test) update(change func(*Status)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change(&t.status)
}

func (c *Counters) add(op verbs.Opcode, length int) {
	bytes, messages := &c.SendBytes, &c.SendMsgs
	switch op {
	case verbs.OpSend, verbs.OpSendInvalidate:
	case verbs.OpRecv:
		bytes, messages = &c.RecvBytes, &c.RecvMsgs
	case verbs.OpWrite:
		bytes, messages = &c.WriteBytes, &c.WriteMsgs
	case verbs.OpRead, verbs.OpReadInvalidate:
		bytes, messages = &c.ReadBytes, &c.ReadMsgs
	default:
		return
	}
	*bytes += uint64(length)
	*messages++
}
