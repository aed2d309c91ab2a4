package dtest

import (
	"bytes"
	"fmt"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs/fault"
)

const (
	reads = 4
	pings = 100
)

// A content is what a buffer holds: a text, a NUL and then filler, as far as it has room.
type content string

func contentOf(server bool, phase string) content {
	return content(fmt.Sprintf("%s RDMA %s data...\x00", map[bool]string{true: "server", false: "client"}[server], phase))
}

func (c content) at(offset int) byte {
	if offset < len(c) {
		return c[offset]
	}
	return 'b'
}

func (c content) put(buffer []byte) {
	harness.Fill(buffer, 'b')
	copy(buffer, c)
}

// check lets each byte be that of either content.
func (c content) check(buffer []byte, or content) error {
	suspect := buffer
	if text := min(max(len(c), len(or)), len(buffer)); bytes.Count(buffer[text:], []byte{'b'}) == len(buffer)-text {
		suspect = buffer[:text]
	}
	for i, got := range suspect {
		if got != c.at(i) && got != or.at(i) {
			return harness.MismatchAt("", buffer, i, c.at)
		}
	}
	return nil
}

func (t *test) writes() bool     { return !t.oneWay || !t.isServer() }
func (t *test) peerWrites() bool { return !t.oneWay || t.isServer() }
func (t *test) label() string    { return strings.ToUpper(t.role()) }

func (t *test) writePhase() error {
	t.always("RDMA WRITE DATA with SEND MSG")
	contentOf(t.isServer(), "write").put(t.source.Bytes)
	// The key that closes this phase is the one that the peer reads through. The real ends name the
	// same buffer again, and race to change its text. This one is ready beforehand.
	next := t.target
	if !t.writeOnly {
		next = t.readable
		contentOf(t.isServer(), "read").put(next.Bytes)
	}
	if err := t.measure(&t.writing, func() error { return t.writeAndClose(next) }); err != nil {
		return err
	}
	// Nothing tells how often a real peer wrote.
	for _, known := range []bool{t.writes(), t.peerWrites() && t.peerIsKrpingd} {
		if known {
			t.Meter.Add(stats.Work{Payload: uint64(t.burst) * uint64(t.size)})
		}
	}
	if t.writeOnly && (t.writes() || t.peerIsKrpingd) {
		t.Meter.Add(stats.Work{Iterations: uint64(t.burst)})
	}
	t.always("%s: RDMA write buffer contains: %s", t.label(), escape.PeerHead(t.target.Bytes))
	if want := contentOf(!t.isServer(), "write"); t.peerWrites() && !t.endsWithImmediate() {
		if t.writeOnly { // the Writes all go to one place, so the last stands for any
			t.Arrived(int(min(t.Fault.Iteration, uint64(t.burst-1))), t.target.Bytes)
		}
		if err := want.check(t.target.Bytes, want); err != nil {
			return err
		}
	}
	t.trace("do_rdma_write_with_msg complete")
	return nil
}

// writeAndClose has the server send its key last, so that it shows the client's Writes to be in place.
func (t *test) writeAndClose(next dapl.Buffer) error {
	if t.writes() {
		if err := t.writeBurst(); err != nil {
			return err
		}
	}
	if t.peerWrites() && t.endsWithImmediate() {
		if err := t.awaitLastWrite(); err != nil {
			return err
		}
	}
	if t.isServer() {
		if err := t.awaitClosingKey("write"); err != nil {
			return err
		}
	}
	t.trace("Sending completion message")
	t.say("Sending RDMA WRITE completion message")
	switch err := t.sendKey(next); {
	case t.isServer() && t.writeOnly:
		return t.link.IgnorePeerClose(err)
	case t.isServer() || err != nil:
		return err
	}
	return t.awaitClosingKey("write")
}

func (t *test) writeBurst() (err error) {
	w := t.newWriter(t.size)
	for w.posted < t.burst && err == nil {
		err = w.post()
	}
	if err == nil {
		err = w.drain()
	}
	if err != nil || !t.isServer() {
		return err
	}
	// Nothing from the client shows that the server's Writes have arrived.
	if err := t.link.PostProbe(t.inbox, t.remote); err != nil {
		return err
	}
	return t.watch.Complete(t.link.Requests)
}

func (t *test) slot(n int) (offset int, local []kdapl.Segment) {
	offset = n * t.size % len(t.inbox.Bytes)
	return offset, t.inbox.Segments(offset, t.size, 1)
}

func (t *test) readPhase() error {
	t.always("RDMA READ DATA with SEND MSG")
	t.reads = make([]measure, reads)
	for n := range t.reads {
		if err := t.read(n); err != nil {
			return err
		}
	}
	t.trace("Sending completion message")
	t.say("Sending RDMA read completion message")
	if err := t.sendKey(t.readable); err != nil {
		return err
	}
	t.always("Waiting for inbound message....")
	if err := t.awaitClosingKey("read"); err != nil {
		return err
	}
	t.always("%s: RCV RDMA read buffer contains: %s", t.label(), escape.PeerHead(t.inbox.Bytes[:t.size]))
	t.trace("do_rdma_read_with_msg complete")
	return nil
}

func (t *test) read(n int) error {
	_, local := t.slot(0)
	sink := t.inbox.Bytes[:t.size]
	harness.Fill(sink, 0xff)
	if err := t.measure(&t.reads[n], func() error {
		if err := t.link.EP.PostRead(local, t.remote, 0, 0); err != nil {
			return err
		}
		t.trace("waiting for rdma_read completion event")
		return t.watch.Complete(t.link.Requests)
	}); err != nil {
		return err
	}
	t.trace("rdma_read # %d completed", n+1)
	t.Meter.Add(stats.Work{Counters: stats.Counters{ReadBytes: uint64(t.size), ReadMsgs: 1}, Payload: uint64(t.size)})
	want := contentOf(!t.isServer(), "read")
	if t.peerIsKrpingd {
		return want.check(sink, want)
	}
	if !t.writes() {
		return nil // a real peer's buffer then has whatever it started with
	}
	// A real peer may not yet have put its text over the one that this end wrote.
	return want.check(sink, contentOf(t.isServer(), "write"))
}

func (t *test) pingPhase() error {
	t.always("PING DATA with SEND MSG")
	clear(t.inbox.Bytes)
	for n := range pings {
		offset, local := t.slot(n)
		t.trace("Pre-posting Receive Message Buffers %s", address(&t.inbox.Bytes[offset]))
		if err := t.link.EP.PostRecv(local, 0); err != nil {
			return err
		}
		t.trace("Posted Receive Message Buffer %s", address(&t.inbox.Bytes[offset]))
	}
	t.Meter.StopClock()
	if t.isServer() {
		t.sideServer.sayReady()
	} else if err := t.awaitReady(); err != nil {
		return err
	}
	for n := range pings {
		if err := t.ping(n); err != nil {
			return fmt.Errorf("ping %d: %w", n, err)
		}
	}
	t.trace("do_ping_pong_msg complete")
	return nil
}

// ping starts the server's clock at the first message, before which a real client sleeps.
func (t *test) ping(n int) error {
	const request, answer = 0x55, 0xaa
	tally := stats.Work{Iterations: 1, Payload: 2 * uint64(t.size)}
	steps := []func() error{func() error { return t.sendPing(request, n) }, func() error { return t.receivePing(answer, n) }}
	if t.isServer() {
		steps = []func() error{func() error { return t.receivePing(request, n) }, func() error { return t.sendPing(answer, n) }}
		if n == 0 {
			if err := steps[0](); err != nil {
				return err
			}
			steps = steps[1:]
		}
	}
	t.Meter.StartClock()
	start := time.Now()
	for _, step := range steps {
		if err := t.measure(&t.pinging, step); err != nil {
			return err
		}
	}
	if !t.isServer() {
		tally.Took = time.Since(start)
	}
	t.Meter.Add(tally)
	return nil
}

// signed shows a byte as the 2006 dtest printed a char.
func signed(b byte) uint32 { return uint32(int8(b)) }

func (t *test) sendPing(first byte, n int) error {
	t.source.Bytes[0] = first
	t.trace("%s: SND buffer %s contains: %#x len=%d", t.label(), start(t.source), signed(first), t.size)
	err := t.send(t.source.All())
	if t.isServer() && n == pings-1 {
		return t.link.IgnorePeerClose(err)
	}
	return err
}

func (t *test) receivePing(want byte, n int) error {
	offset, _ := t.slot(n)
	// A krpingd peer sends what it wrote, but for the first byte.
	ping, whole := t.inbox.Bytes[offset:][:1], content([]byte{want})+contentOf(!t.isServer(), "write")[1:]
	if t.peerIsKrpingd {
		ping = t.inbox.Bytes[offset:][:t.size]
	}
	if t.Fault.Kind != fault.BadRKey {
		t.Before(n)
	}
	t.trace("waiting for message receive event")
	if err := t.receive(t.size); err != nil {
		return err
	}
	t.Arrived(n, ping)
	first := &ping[0]
	t.trace("inbound message; message arrived!")
	t.trace("%s: RCV buffer %s contains: %#x len=%d", t.label(), address(first), signed(*first), t.size)
	defer clear(ping) // or it would pass for the next ping in this slot
	return whole.check(ping, whole)
}
