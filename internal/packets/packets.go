// Package packets adds up, and names, the counters of a transport.
package packets

import (
	"slices"
	"sync"

	"github.com/krpingd/krpingd/verbs"
)

// A Counter is one field of [verbs.PacketCounters].
type Counter struct {
	// Name is its path in JSON, with underscores.
	Name  string
	Value *uint64
}

// Each lists the counters. The packets sent, received and retransmitted come first.
func Each(c *verbs.PacketCounters) []Counter {
	all := []Counter{
		{"packets_sent", &c.Sent}, {"packets_received", &c.Received}, {"retransmitted", &c.Retransmitted}, {"timeouts", &c.Timeouts},
		{"duplicates", &c.Duplicates}, {"out_of_sequence", &c.OutOfSequence}, {"icrc_errors", &c.ICRCErrors},
		{"ecn_marks", &c.ECNMarks}, {"cnps_sent", &c.CNPsSent}, {"cnps_received", &c.CNPsReceived},
	}
	naks := func(prefix string, n *verbs.NAKCounters) []Counter {
		return []Counter{
			{prefix + "sequence", &n.Sequence}, {prefix + "rnr", &n.NotReady}, {prefix + "invalid_request", &n.InvalidRequest},
			{prefix + "remote_access", &n.RemoteAccess}, {prefix + "remote_operation", &n.RemoteOperation},
		}
	}
	return slices.Concat(all, naks("naks_sent_", &c.NAKsSent), naks("naks_received_", &c.NAKsReceived))
}

// EachDrop lists the reasons for which a port drops packets.
func EachDrop(d *verbs.Drops) []Counter {
	return []Counter{{"malformed", &d.Malformed}, {"stray", &d.Stray}, {"icrc", &d.ICRCErrors}, {"overflow", &d.Overflows}}
}

// Sum returns a new value, or nil if both are.
func Sum(a, b *verbs.PacketCounters) *verbs.PacketCounters {
	if a == nil {
		a, b = b, a
	}
	if a == nil {
		return nil
	}
	sum := *a
	if b != nil {
		more := Each(b)
		for i, counter := range Each(&sum) {
			*counter.Value += *more[i].Value
		}
	}
	return &sum
}

// A Tally is the counters of all the QPs of a test. Its zero value is ready for use.
type Tally struct {
	mu    sync.Mutex
	ended *verbs.PacketCounters
	qps   []verbs.QP
}

// Watch adds a QP, if its device has counters.
func (t *Tally) Watch(qp verbs.QP) {
	if _, counts := qp.Packets(); !counts {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.qps) == cap(t.qps) { // or a test that makes many would keep them all
		t.qps = slices.DeleteFunc(t.qps, func(old verbs.QP) bool {
			ended := old.Err() != nil
			if ended {
				t.ended = Sum(t.ended, of(old))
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
func (t *Tally) Add(more *verbs.PacketCounters) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.ended = Sum(t.ended, more)
}

// Total is nil if no device has had counters.
func (t *Tally) Total() *verbs.PacketCounters {
	t.mu.Lock()
	defer t.mu.Unlock()
	total := Sum(t.ended, nil)
	for _, qp := range t.qps {
		total = Sum(total, of(qp))
	}
	return total
}

// On returns d, with each QP that it makes watched.
func (t *Tally) On(d verbs.Device) verbs.Device { return device{d, t} }

type device struct {
	verbs.Device
	tally *Tally
}

func (d device) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	if err == nil {
		d.tally.Watch(qp)
	}
	return qp, err
}
