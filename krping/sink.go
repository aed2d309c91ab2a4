package krping

// A Send needs a receive to be waiting, and on iWARP one that finds none ends the connection. So with op=send
// the server keeps a window of receives posted, and sends a credit for each part of it that it has posted
// again. Its answer to the goodbye tells the client that all has come, and was right.

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

const (
	creditsInWindow = 4
	// creditInboxes is a client's: for the credits, an advert or an answer, and a stop request.
	creditInboxes = creditsInWindow + usualInboxes
)

// sharesInbox reports whether all Sends land in one place. A notice must then differ from them in length.
func (c *config) sharesInbox() bool { return !c.validate && c.size > 2048 }

// sendsInCredit is how many more Sends a credit allows.
func (c *config) sendsInCredit() int {
	const most, bytes = 128, 1 << 20
	if c.sharesInbox() {
		return most
	}
	return max(min(bytes/c.size, most), 1)
}

func (c *config) sendsAllowed(credits uint64) uint64 {
	return (creditsInWindow + credits) * uint64(c.sendsInCredit())
}

// inboxes is how many receives an end has room for.
func (c *config) inboxes() int {
	switch {
	case c.op != verbs.OpSend:
		return usualInboxes
	case c.role == Client:
		return creditInboxes
	}
	return creditsInWindow*c.sendsInCredit() + 1 // with the goodbye
}

func sinkInboxes(memory *memory, c *config) ([]verbs.SGE, error) {
	inboxes, size, stride := make([]verbs.SGE, c.inboxes()), max(c.size, messageSize), roundUp(c.size, cacheLine)
	if c.sharesInbox() {
		stride = 0
	}
	all, err := memory.allocRegistered(memory.alloc, (len(inboxes)-1)*stride+size, verbs.LocalWrite|c.ordering())
	for i := 0; i < len(inboxes) && err == nil; i++ {
		inboxes[i] = verbs.SGE{Bytes: all.Bytes[i*stride:][:size], Key: all.Key}
	}
	return inboxes, err
}

// A sink is the server of op=send.
type sink struct {
	*benchmark
	received    uint64
	completions []verbs.Completion
	receives    []verbs.RecvRequest
	credit      [1]verbs.SendRequest
}

func (b *benchmark) runSink() error {
	m := b.messages
	s := &sink{benchmark: b, completions: make([]verbs.Completion, 64), credit: [1]verbs.SendRequest{m.noticeRequest(credit, 0)}}
	b.meter.StartClock()
	for !m.gotGoodbye() {
		b.work.watch.Arm()
		if err := s.receive(); err != nil && !m.gotGoodbye() {
			return b.ending.leftUnseen(err)
		}
	}
	m.hasMessage = false
	if sent := m.peerGoodbye.iterations; sent != s.received {
		return errno.Errorf(unix.EPROTO, "the client counted %d Sends, and the server %d", sent, s.received)
	}
	return b.ending.afterGoodbye(s.received, 0)
}

// receive takes what has come, and makes room for more.
func (s *sink) receive() error {
	m, size := s.messages, s.config.size
	n, err := s.work.next(s.completions)
	s.receives = s.receives[:0]
	for i := 0; i < n && err == nil; i++ {
		c := &s.completions[i]
		op, inbox := splitWorkID(c.ID)
		if c.Status != verbs.Success || op != verbs.OpRecv || c.Length == messageSize && s.isNotice(m.inboxes[inbox].Bytes[:messageSize]) {
			err = s.handleOther(i)
		} else if err = s.check(m.inboxes[inbox].Bytes[:c.Length]); err == nil {
			s.received++
			s.receives = append(s.receives, verbs.RecvRequest{ID: c.ID, Local: m.inboxes[inbox : inbox+1]})
		}
	}
	count := uint64(len(s.receives))
	s.sends += count
	s.log.traceCompletions(verbs.OpRecv, count)
	s.meter.Add(stats.Work{Counters: stats.Repeated(verbs.OpRecv, size, count), Iterations: count, Payload: count * uint64(size)})
	if err != nil {
		return err
	}
	_, err = s.work.qp.PostRecv(s.receives)
	// The queue has room for the credits of one window, and the completion of one may come after the Sends that it allows.
	for err == nil && s.credited < s.sends/uint64(s.config.sendsInCredit()) && s.work.outstanding < creditsInWindow {
		s.credited++
		s.work.outstanding++
		_, err = s.work.qp.PostSend(s.credit[:])
	}
	return s.work.postError(err)
}

// isNotice is also true of a message that cannot be fetched, because the mailbox then reports why.
func (s *sink) isNotice(message []byte) bool {
	return s.memory.gpu.CopyOut(message) != nil || decodeNotice(message).kind != 0
}

// handleOther counts the advert, though its completion may come in a warm-up.
func (s *sink) handleOther(i int) error {
	defer func(held bool) { s.meter.Held = held }(s.meter.Held)
	s.meter.Held = false
	return s.messages.handleOthers(s.completions[i : i+1])
}

func (s *sink) check(data []byte) error {
	n := s.received
	if len(data) != s.config.size {
		return errno.Errorf(unix.EPROTO, "Send %d has %d bytes, and not %d", n, len(data), s.config.size)
	}
	s.faults.Before(s.iteration(n), nil)
	if !s.config.validate {
		return nil
	}
	if err := s.memory.gpu.CopyOut(data); err != nil {
		return err
	}
	s.faults.Arrived(s.iteration(n), data)
	want := s.source(0).Bytes
	fillStreamed(want, n)
	if err := compare(data, want, s.iteration(n)); err != nil {
		return err
	}
	return s.memory.poison(data)
}
