package krping

import (
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/verbs"
)

// Status is a snapshot of a test. After Run has returned, it is final.
type Status struct {
	// Name and Background are the options for the program that runs the test.
	Name       string
	Background bool
	// Standing marks a server with the persist option. Its figures add up those of its Clients
	// that have ended.
	Standing bool
	Clients  Clients

	// A server may take some of these from its client.
	Role     Role
	Kind     Kind
	Size     int
	MemMode  MemMode
	Validate bool

	// Failures counts the attempts that a client with retry has lost.
	Failures int
	// Connected is false while a server listens or a client connects. After a failure it is false until
	// an iteration has completed, since a link may connect and carry nothing.
	Connected bool
	// Device, Local and Peer are empty until they are known.
	Device      string
	Local, Peer netip.AddrPort

	// Iterations counts the pings that have completed, or the operations of a benchmark. Its passive
	// end learns the number when a krpingd client ends.
	Iterations uint64
	// PayloadBytes is what they are known to have delivered, both directions added.
	PayloadBytes uint64
	// Elapsed is the time from the start of the first to the end of the last, or to now.
	Elapsed  time.Duration
	Counters Counters
	// Transport is nil unless the device counts its packets.
	Transport *verbs.PacketCounters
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
	status := t.latest()
	status.addFigures(&t.earlier)
	status.Transport = t.packets.Total()
	return status
}

func (s *Status) addFigures(more *Status) {
	s.Iterations, s.PayloadBytes, s.Elapsed = s.Iterations+more.Iterations, s.PayloadBytes+more.PayloadBytes, s.Elapsed+more.Elapsed
}

// attempt is Status without the attempts that have failed.
func (t *Test) attempt() Status {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.latest()
}

func (t *Test) latest() Status {
	status := t.status
	status.Connected = status.Connected && (status.Failures == 0 || status.Iterations > 0)
	if !t.runningSince.IsZero() {
		status.Elapsed = time.Since(t.runningSince)
	}
	return status
}

func (t *Test) update(change func(*Status)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change(&t.status)
}

// startClock begins the time that Elapsed counts.
func (t *Test) startClock() { t.update(func(*Status) { t.runningSince = time.Now() }) }

// stopClock may be called again, and then does nothing.
func (t *Test) stopClock() {
	t.update(func(s *Status) {
		if !t.runningSince.IsZero() {
			s.Elapsed, t.runningSince = time.Since(t.runningSince), time.Time{}
		}
	})
}

func (c *Counters) merge(more Counters) {
	*c = Counters{
		c.SendBytes + more.SendBytes, c.SendMsgs + more.SendMsgs, c.RecvBytes + more.RecvBytes, c.RecvMsgs + more.RecvMsgs,
		c.WriteBytes + more.WriteBytes, c.WriteMsgs + more.WriteMsgs, c.ReadBytes + more.ReadBytes, c.ReadMsgs + more.ReadMsgs,
	}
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
