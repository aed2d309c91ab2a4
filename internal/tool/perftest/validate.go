package perftest

// With --validate each message in flight has a slot of its own, and a pattern that follows from its number. A
// receiver checks what it gets, and a sender what it reads or reads back. An atomic must find the count of those before.

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// A lane has so many slots, within so many bytes.
	checkedSlots, checkedBytes = 64, 1 << 20
	// checkedReceiveBytes bounds the receives of all lanes.
	checkedReceiveBytes = 64 << 20
	// checkedReads is how many read back at once. Every NIC serves so many.
	checkedReads = 4
)

// readsBack reports whether a Read follows each Write.
func (a *args) readsBack() bool { return a.validates && a.verb == writeVerb && !a.isLatency }

// fill starts with the seed, so that a datagram can be checked though others are lost.
func fill(data []byte, seed byte) {
	for i := range data {
		data[i] = seed + byte(uint32(i)*2654435761>>24)
	}
}

// openExpected takes the checks' memory from the device, so that it counts towards the limit on memory.
func (t *test) openExpected() error {
	if !t.validates {
		return nil
	}
	memory, err := allocate(&t.scope, t.device, t.size*t.qps)
	if err != nil {
		return err
	}
	for i, l := range t.lanes {
		l.expected = memory[i*t.size:][:t.size]
	}
	return nil
}

// A checker is the hooks of one lane's loop.
type checker struct {
	*measurement
	lane   *lane
	config *loop.Config
	want   []byte
	// unprepared is the error of a copy to the GPU, which the next check reports.
	unprepared error
}

// addChecks also lets a fault see each message.
func (m *measurement) addChecks(l *lane, config *loop.Config) {
	c := &checker{measurement: m, lane: l, config: config}
	config.Hooks = &loop.Hooks{Starting: c.starting, Completed: c.completed, Arrived: c.arrived}
	if !m.validates {
		return
	}
	c.want = l.expected[:m.size]
	var requests []verbs.SendRequest
	for slot, r := range config.Requests {
		if m.verb == atomicVerb {
			r.Remote = l.remote()
		}
		requests = append(requests, r)
		if m.readsBack() {
			requests = append(requests, verbs.SendRequest{Op: verbs.OpRead, Local: []verbs.SGE{part(l.readBack, slot*m.size, m.size)}, Remote: r.Remote})
		}
	}
	config.Requests = requests
	if config.Depth > 0 && m.sends() {
		// A Write must not be posted until the Read of the last message in its slot has completed. The peer
		// reads the slot only as it sends the answer, so a Write that follows too soon changes what is read back.
		ring := len(requests) - int(one(m.readsBack()))
		config.Depth, config.SignalEvery = min(max(config.Depth, int(m.perMessage)), ring), 1
		config.PostList = min(config.PostList, config.Depth)
	}
}

func (c *checker) request(n uint64) *verbs.SendRequest {
	return &c.config.Requests[n%uint64(len(c.config.Requests))]
}

func (c *checker) starting(n uint64) {
	if !c.isWarmUp {
		c.faults.Before(n/c.perMessage, nil)
	}
	if !c.validates {
		return
	}
	r := c.request(n)
	if r.Op == verbs.OpCompareSwap {
		r.CompareAdd, r.Swap = c.lane.atomics+n, c.lane.atomics+n+1
	}
	if data := r.Local[0].Bytes; r.Op == verbs.OpRead || c.verb == atomicVerb {
		harness.Fill(data, 0xa5)
	} else {
		fill(data, byte(n/c.perMessage+1))
	}
	c.unprepared = cmp.Or(c.unprepared, c.gpuMemory.CopyIn(r.Local[0].Bytes))
}

func (c *checker) completed(n uint64) error {
	if !c.validates || c.unprepared != nil {
		return c.unprepared
	}
	switch r := c.request(n); {
	case c.verb == atomicVerb:
		return c.compare(n, r.Local[0].Bytes, binary.NativeEndian.AppendUint64(c.want[:0], c.lane.atomics+n))
	case c.verb == readVerb: // this end's target has what the peer's has
		return c.compare(n, r.Local[0].Bytes, c.lane.target.Bytes[r.Remote.Addr-c.lane.theirs.Addr:][:c.size])
	case r.Op == verbs.OpRead:
		fill(c.want, byte(n/c.perMessage+1))
		return c.compare(n/c.perMessage, r.Local[0].Bytes, c.want)
	}
	return nil
}

func (c *checker) arrived(n uint64) (err error) {
	if !c.sends() {
		c.faults.Before(n, nil)
	}
	if !c.validates || c.readsBack() {
		return nil
	}
	got, seed := c.lane.target.Bytes[:c.size], byte(n+1)
	if c.verb == sendVerb {
		got = c.config.Receives[n%uint64(len(c.config.Receives))].Local[0].Bytes[verbs.GRHLen*one(c.datagrams):][:c.size]
		defer func() {
			harness.Fill(got, 0xa5)
			err = cmp.Or(err, c.gpuMemory.CopyIn(got))
		}()
	}
	if err := c.gpuMemory.CopyOut(got[:1]); err != nil {
		return err
	}
	if c.datagrams && !c.isLatency {
		seed = got[0]
	}
	fill(c.want, seed)
	if !c.usesReceives() {
		c.want[c.size-1] = seed
		harness.Settles(got, c.want)
	}
	return c.compare(n, got, c.want)
}

func (c *checker) compare(n uint64, got, want []byte) error {
	if err := c.gpuMemory.CopyOut(got); err != nil {
		return err
	}
	if !c.isWarmUp {
		c.faults.Arrived(n, got)
	}
	if bytes.Equal(got, want) {
		return nil
	}
	return harness.Mismatch(fmt.Sprintf("message %d of QP %d", n, slices.Index(c.lanes, c.lane)+1), got, want)
}
