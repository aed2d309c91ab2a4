package rc

import (
	"bytes"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// scripted returns an end whose peer the test plays.
func scripted(t *testing.T) *end {
	return newEnd(t, Config{MTU: mtu, IRD: 2, ORD: 2, AckTimeout: time.Second, Retries: 7})
}

func (e *end) hear(h wire.Header, length int) { e.Receive(&h, make([]byte, length), false, 0) }

// says returns what the end sends now, each packet as its opcode, PSN and any syndrome.
func (e *end) says() (text string) {
	batch := new(wire.Batch)
	batch.Reset(netip.AddrPortFrom(netip.IPv6Loopback(), wire.Port), netip.IPv6Loopback(), false)
	e.Transmit(batch, CostOf(64, 64*mtu), 0)
	for _, run := range batch.Runs() {
		var h wire.Header
		_, err := h.Parse(run.Bytes)
		testenv.Must(e.t, err)
		text += fmt.Sprintf(" %02x@%d", uint8(h.Opcode), h.PSN)
		if h.Opcode == wire.Acknowledge {
			text += fmt.Sprintf("=%02x", uint8(h.Syndrome))
		}
	}
	return strings.TrimSpace(text)
}

func (e *end) aimed(op wire.Opcode, psn wire.PSN, length uint32) wire.Header {
	return wire.Header{Opcode: op, PSN: psn, AckRequest: true, Addr: e.mr.Remote().Addr, Key: uint32(e.mr.Remote().Key), Length: length}
}

func TestBadRequestsAreRefused(t *testing.T) {
	for says, c := range map[string]struct {
		op              wire.Opcode
		length, payload int
		nak             string
	}{
		"cannot follow": {wire.WriteMiddle, 0, mtu, "61"},
		"the MTU is":    {wire.WriteFirst, 2 * mtu, mtu - 4, "61"},
		"do not add up": {wire.WriteOnly, 8, 4, "61"},
		"peer's Write":  {wire.WriteFirst, 1 << 30, mtu, "62"},
		"peer's Read":   {wire.ReadRequest, 1 << 30, 0, "62"},
	} {
		e := scripted(t)
		e.hear(e.aimed(c.op, 0, uint32(c.length)), c.payload)
		testenv.Equal(t, "the answer", e.says(), "11@0="+c.nak)
		testenv.Fails(t, e.Err(), unix.EPROTO, says)
	}
}

func TestGapDrawsOneNAKAndRepeatsAreNotApplied(t *testing.T) {
	e := scripted(t)
	for _, step := range []struct {
		op   wire.Opcode
		psn  wire.PSN
		says string
	}{
		{wire.WriteOnly, 1, "11@0=60"}, {wire.WriteOnly, 2, ""}, {wire.WriteOnly, 0, "11@0=1f"},
		{wire.SendOnly, 1, "11@1=2e"}, {wire.WriteOnly, 2, ""}, {wire.SendOnly, 0, "11@0=1f"},
		{wire.ReadRequest, 1, "10@1"}, {wire.ReadRequest, 1, "10@1"},
	} {
		e.hear(e.aimed(step.op, step.psn, 0), 0)
		testenv.Equal(t, "the answer", e.says(), step.says)
	}
	testenv.Equal(t, "the counters", *e.counters, verbs.PacketCounters{
		Sent: 6, Received: 8, Retransmitted: 1, Duplicates: 2, OutOfSequence: 3, NAKsSent: verbs.NAKCounters{Sequence: 1, NotReady: 1},
	})
}

func TestLateRepeatOfAReadWhoseKeyHasGoneIsIgnored(t *testing.T) {
	e := scripted(t)
	read := e.aimed(wire.ReadRequest, 0, mtu+1)
	e.hear(read, 0)
	testenv.Equal(t, "the answer", e.says(), "0d@0 0f@1")
	testenv.Must(t, e.mr.Close())
	e.hear(read, 0)
	testenv.Equal(t, "the answer", e.says(), "")
	testenv.Must(t, e.Err())
}

func TestRepeatedResponseMayBeginWithMiddle(t *testing.T) {
	e := scripted(t)
	_, err := e.qp.Enqueue([]verbs.SendRequest{{Op: verbs.OpRead, Local: e.list(e.bytes(readInto, 0, 3*mtu), 0)}})
	testenv.Must(t, err)
	testenv.Equal(t, "the request", e.says(), "0c@0")
	e.hear(wire.Header{Opcode: wire.ReadResponseFirst}, mtu)
	e.hear(wire.Header{Opcode: wire.ReadResponseLast, PSN: 2}, mtu)
	testenv.Equal(t, "the request", e.says(), "0c@1")
	e.hear(wire.Header{Opcode: wire.ReadResponseMiddle, PSN: 1}, mtu)
	e.hear(wire.Header{Opcode: wire.ReadResponseLast, PSN: 2}, mtu)
	n, err := e.cq.Poll(make([]verbs.Completion, 1))
	testenv.Must(t, err)
	testenv.Equal(t, "the completions", n, 1)
}

func TestCNPSlowsTheSenderOnce(t *testing.T) {
	e := scripted(t)
	_, err := e.qp.Enqueue([]verbs.SendRequest{{Op: verbs.OpWrite, Local: e.list(e.memory[:200*mtu], 0)}})
	testenv.Must(t, err)
	before := strings.Count(e.says(), "@")
	e.hear(wire.Header{Opcode: wire.CNP}, 0)
	e.hear(wire.Header{Opcode: wire.CNP}, 0)
	e.hear(wire.Header{Opcode: wire.Acknowledge, PSN: wire.PSN(before - 1), Syndrome: 3}, 0) // with credits, as from a NIC
	testenv.Equal(t, "the next flight", strings.Count(e.says(), "@"), before/2+before/growEvery)
	testenv.Equal(t, "the CNPs", e.counters.CNPsReceived, 2)
}

func TestAfterATimeoutOnePacketProbesAndReadsStaySmall(t *testing.T) {
	e := scripted(t)
	_, err := e.qp.Enqueue([]verbs.SendRequest{{Op: verbs.OpRead, Local: e.list(e.memory[:200*mtu], 0)}})
	testenv.Must(t, err)
	testenv.Equal(t, "the request", e.says(), "0c@0")
	e.Expire(time.Second)
	testenv.Equal(t, "the probe", e.says(), "0c@0")
	testenv.Equal(t, "its packets and its cost", [2]int{int(e.next), e.InFlight()}, [2]int{1, 0})
	e.hear(wire.Header{Opcode: wire.ReadResponseOnly}, mtu)
	testenv.Equal(t, "the rest of the first request", e.says(), "0c@1")
	for psn := range wire.PSN(63) {
		e.hear(wire.Header{Opcode: wire.ReadResponseMiddle, PSN: psn + 1}, mtu)
	}
	testenv.Equal(t, "the next request", e.says(), "0c@64")
	testenv.Equal(t, "its packets", e.next.Sub(64), 64/2+64/growEvery)
}

func TestAnOverflowDrawsANAKUnlessTheReceiverWasNotReady(t *testing.T) {
	e := scripted(t)
	e.AskToRepeat()
	testenv.Equal(t, "the answer", e.says(), "11@0=60")
	e.hear(e.aimed(wire.SendOnly, 0, 0), 0)
	testenv.Equal(t, "the answer", e.says(), "11@0=2e")
	e.AskToRepeat()
	testenv.Equal(t, "the answer", e.says(), "")
}

func TestOnlyAGapShortensTheFirstWait(t *testing.T) {
	e := scripted(t)
	_, err := e.qp.Enqueue([]verbs.SendRequest{{Op: verbs.OpWrite, Local: e.list(e.memory[:2*mtu], 0)}})
	testenv.Must(t, err)
	testenv.Equal(t, "the request", e.says(), "06@0 08@1")
	testenv.Equal(t, "the wait", e.Deadline(), e.AckTimeout)
	e.roundTrip = time.Microsecond
	e.hear(wire.Header{Opcode: wire.Acknowledge, Syndrome: wire.NAKSequence}, 0)
	for _, wait := range []time.Duration{leastEarlyWait, e.AckTimeout} {
		testenv.Equal(t, "the repeat", e.says(), "06@0 08@1")
		testenv.Equal(t, "the wait", e.Deadline(), wait)
		e.Expire(wait)
	}
}

// FuzzConn gives an end that has work of its own any packets at all. It must not touch its source data.
func FuzzConn(f *testing.F) {
	f.Add([]byte{0x11, 0, 0x1f, 0, 0x0a, 0, 0, 1, 0x0c, 1, 0, 2, 0x04, 3, 0, 0, 0x0d, 1, 0, 2, 0x11, 2, 0x60, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		n := newNetwork(t, 1, 0, new(wire.Batch))
		e := n.ends[0]
		e.postAll(n.Rand)
		e.peer.postAll(n.Rand)
		e.postReceives(4)
		source := bytes.Clone(e.memory[:offsetOf(arrivals, 0)])
		for ; len(script) >= 4 && e.Err() == nil; script = script[4:] {
			lengths := [8]int{0, 1, mtu, mtu + 1, 2 * mtu, 3 * mtu, slot, 1 << 30}
			h := e.aimed(wire.Opcode(script[0]), e.expected.Add(int(int8(script[1]))), uint32(lengths[script[3]>>3&7]))
			h.Addr, h.Syndrome = h.Addr+uint64(offsetOf(arrivals, 0)), wire.Syndrome(script[2])
			if !h.Opcode.IsRequest() {
				h.PSN = e.unacked.Add(int(int8(script[1])))
			}
			if h.Opcode.Kind() != 0 && h.Opcode != wire.Datagram {
				e.hear(h, lengths[script[3]&3])
			}
			if script[3]&0x40 != 0 {
				n.now = e.Deadline()
				e.Expire(n.now)
			}
			if script[3]&0x80 == 0 {
				n.transmit(e)
			}
			testenv.Equal(t, "having sound accounts", e.inFlight >= 0 && e.frontier.Sub(e.next) >= 0, true)
		}
		testenv.Equal(t, "the source being whole", bytes.HasPrefix(e.memory, source), true)
	})
}
