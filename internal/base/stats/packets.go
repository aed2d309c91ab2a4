package stats

import (
	"slices"
	"sync"

	"github.com/krpingd/krpingd/verbs"
)

// A NamedCounter is one field of [verbs.PacketCounters].
type NamedCounter struct {
	// Name is its path in JSON, with underscores.
	Name  string
	Value *uint64
}

// EachPacketCounter lists the counters. The packets sent, received and retransmitted come first.
func EachPacketCounter(c *verbs.PacketCounters) []NamedCounter {
	all := []NamedCounter{
		{"packets_sent", &c.Sent}, {"packets_received", &c.Received}, {"retransmitted", &c.Retransmitted}, {"timeouts", &c.Timeouts},
		{"duplicates", &c.Duplicates}, {"out_of_sequence", &c.OutOfSequence}, {"icrc_errors", &c.ICRCErrors},
		{"ecn_marks", &c.ECNMarks}, {"cnps_sent", &c.CNPsSent}, {"cnps_received", &c.CNPsReceived},
	}
	naks := func(prefix string, n *verbs.NAKCounters) []NamedCounter {
		return []NamedCounter{
			{prefix + "sequence", &n.Sequence}, {prefix + "rnr", &n.NotReady}, {prefix + "invalid_request", &n.InvalidRequest},
			{prefix + "remote_access", &n.RemoteAccess}, {prefix + "remote_operation", &n.RemoteOperation},
		}
	}
	return slices.Concat(all, naks("naks_sent_", &c.NAKsSent), naks("naks_received_", &c.NAKsReceived))
}

// EachDrop lists the reasons for which a port drops packets.
func EachDrop(d *verbs.Drops) []NamedCounter {
	return []NamedCounter{{"malformed", &d.Malformed}, {"stray", &d.Stray}, {"icrc", &d.ICRCErrors}, {"overflow", &d.Overflows}}
}

// SumPackets returns a new value, or nil if both are.
func SumPackets(a, b *verbs.PacketCounters) *verbs.PacketCounters {
	if a == nil {
		a, b = b, a
	}
	if a == nil {
		return nil
	}
	sum := *a
	if b != nil {
		more := EachPacketCounter(b)
		for i, counter := range EachPacketCounter(&sum) {
			*counter.Value += *more[i].Value
		}
	}
	return &sum
}

// Packets is the counters of all the QPs of a test. Its zero value is ready for use.
type Packets struct {
	mu    sync.Mutex
	ended *verbs.PacketCounters
	qps   []verbs.QP
}

// Watch adds a QP, if its device has counters.
func (t *Packets) Watch(qp verbs.QP) {
	if _, counts := qp.Packets(); !counts {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.qps) == cap(t.qps) { // or a test that makes many would keep them all
		t.qps = slices.DeleteFunc(t.qps, func(old verbs.QP) bool {
			ended := old.Err() != nil
			if ended {
				t.ended = SumPackets(t.ended, of(old))
			}
			return ended
		})
	}
	t.qps = append(t.qps, qp)
}

func of(qp verbs.QP) *verbs.PacketCounters {
	counters, _ := qp.Packets()
	return &counters
}

// Add adds the total of another test, which may be nil.
func (t *Packets) Add(more *verbs.PacketCounters) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.ended = SumPackets(t.ended, more)
}

// Total is nil if no device has had counters.
func (t *Packets) Total() *verbs.PacketCounters {
	t.mu.Lock()
	defer t.mu.Unlock()
	total := SumPackets(t.ended, nil)
	for _, qp := range t.qps {
		total = SumPackets(total, of(qp))
	}
	return total
}
