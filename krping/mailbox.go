package krping

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// usualInboxes allows for a stop request, which is the one message that may come out of turn.
const usualInboxes = 2

var errOutOfTurn = errno.New(unix.EPROTO, "the peer sent a message out of turn")

// A mailbox sends and receives the messages of one end. Since they come in among the completions of
// all other work, it also does the waiting for that.
type mailbox struct {
	// gpu is set if the inboxes are in a GPU, as those of a server of op=send may be.
	gpu *harness.GPUMemory
	// goodbyeFailure is why this end's goodbye may not have arrived.
	goodbyeFailure error

	work  *workQueue
	meter *stats.Part
	log   *logger

	peer peerKind
	role Role

	inboxes []verbs.SGE
	outbox  verbs.SGE
	// notices are those that never change, so that any number can be in flight.
	notices     map[noticeKind]verbs.SGE
	receive     [1]verbs.RecvRequest
	completions [1]verbs.Completion

	// The peer's latest message, and the key that it invalidated.
	hasMessage  bool
	message     [messageSize]byte
	invalidated verbs.Key

	// peerGoodbye is the notice with which the peer has ended, once that has come.
	peerGoodbye notice
	sentGoodbye bool
	// askedToStop is set in a client that has had a stop request.
	askedToStop bool
	stop        stopRequester
	// warming is set until a warm-up has ended.
	warming bool
	// takesCredits is set in a client with op=send, and credits counts them.
	takesCredits bool
	credits      uint64
}

// A stopRequester sends a server's stop request, on whichever goroutine finds it due. iWARP lets a
// server send only once it has heard from its client.
type stopRequester struct {
	request             [1]verbs.SendRequest
	wanted, heard, sent atomic.Bool
}

func (s *stopRequester) sendIfDue(qp verbs.QP) {
	if s.wanted.Load() && s.heard.Load() && !s.sent.Swap(true) {
		_, _ = qp.PostSend(s.request[:]) // if it cannot go, no answer comes
	}
}

func (m *mailbox) open(memory *memory, c *config) error {
	constant, inboxes := []noticeKind{stopRequest, warmedUp, credit}, c.inboxes()
	all, err := memory.allocRegistered(memory.allocOnHost, (1+len(constant)+min(inboxes, creditInboxes))*cacheLine, verbs.LocalWrite)
	if err != nil {
		return err
	}
	next := func() verbs.SGE {
		slot := verbs.SGE{Bytes: all.Bytes[:messageSize], Key: all.Key}
		all.Bytes = all.Bytes[cacheLine:]
		return slot
	}
	m.outbox, m.notices = next(), make(map[noticeKind]verbs.SGE)
	for _, kind := range constant {
		m.notices[kind] = next()
		notice{kind: kind}.encode(m.notices[kind].Bytes)
	}
	m.stop.request[0] = m.noticeRequest(stopRequest, verbs.Unsignaled)
	m.takesCredits = c.op == verbs.OpSend && c.role == Client
	if c.op == verbs.OpSend && c.role == Server {
		m.gpu = memory.gpu
		m.inboxes, err = sinkInboxes(memory, c)
		return err
	}
	for range inboxes {
		m.inboxes = append(m.inboxes, next())
	}
	return nil
}

func (m *mailbox) noticeRequest(kind noticeKind, flags verbs.SendFlags) verbs.SendRequest {
	return verbs.SendRequest{ID: workID(verbs.OpSend, 0), Op: verbs.OpSend, Flags: flags, Local: []verbs.SGE{m.notices[kind]}}
}

func (m *mailbox) postFirstReceive() error { return m.postReceive(0) }

// connected is called before this end sends anything.
func (m *mailbox) connected(peer peerKind, role Role) (err error) {
	m.peer, m.role = peer, role
	wantsAll := peer == krpingdPeer && role == Client || len(m.inboxes) > usualInboxes
	for inbox := 1; wantsAll && inbox < len(m.inboxes) && err == nil; inbox++ {
		err = m.postReceive(inbox)
	}
	return err
}

func (m *mailbox) postReceive(inbox int) error {
	m.receive[0] = verbs.RecvRequest{ID: workID(verbs.OpRecv, inbox), Local: m.inboxes[inbox : inbox+1]}
	_, err := m.work.qp.PostRecv(m.receive[:])
	return m.work.postError(err)
}

func (m *mailbox) peerIsKrpingd() bool { return m.peer != foreignPeer }

func (m *mailbox) gotGoodbye() bool { return m.peerGoodbye.kind != 0 }

// canAskToStop reports whether this is a server whose client takes a stop request.
func (m *mailbox) canAskToStop() bool { return m.role == Server && m.peer == krpingdPeer }

// askToStop may be called from any goroutine.
func (m *mailbox) askToStop() {
	if m.canAskToStop() {
		m.stop.wanted.Store(true)
		m.stop.sendIfDue(m.work.qp)
	}
}

func (m *mailbox) queueAdvert(b dataBuffer, size int) {
	advert{Remote: b.remote, length: size}.encode(m.outbox.Bytes)
	if m.log.tracing() {
		m.log.trace(fmt.Sprintf("RDMA addr %x rkey %x len %d", b.remote.Addr, b.remote.Key, size))
	}
	m.work.queue(verbs.SendRequest{Op: verbs.OpSend}, m.outbox)
}

// sendGoodbye reports no failure, since the peer may leave as soon as it has the notice.
func (m *mailbox) sendGoodbye(n notice) {
	m.sentGoodbye = true
	n.encode(m.outbox.Bytes)
	m.work.queue(verbs.SendRequest{Op: verbs.OpSend}, m.outbox)
	m.goodbyeFailure = m.work.post()
	if m.goodbyeFailure == nil {
		m.goodbyeFailure = m.awaitWork()
	}
}

// post posts the queued work, unless the peer has spoken out of turn.
func (m *mailbox) post() error {
	if m.hasMessage {
		return errOutOfTurn
	}
	return m.work.post()
}

// postAndAwaitWork posts the queued work, and waits for its completion.
func (m *mailbox) postAndAwaitWork() error {
	if err := m.post(); err != nil {
		return err
	}
	return m.awaitWork()
}

// awaitWork waits until the posted work has completed.
func (m *mailbox) awaitWork() error {
	for m.work.outstanding > 0 {
		if err := m.collect(); err != nil {
			return err
		}
	}
	return nil
}

// awaitMessage also waits for the peer's next message, and leaves it in m.message.
func (m *mailbox) awaitMessage() error {
	for m.work.outstanding > 0 || !m.hasMessage {
		if err := m.collect(); err != nil {
			return err
		}
	}
	m.hasMessage = false
	return nil
}

// awaitGoodbye is for an end to which no other message is due.
func (m *mailbox) awaitGoodbye() error {
	err := m.awaitMessage()
	switch {
	case m.gotGoodbye():
		return nil
	case err == nil:
		return errOutOfTurn
	}
	return err
}

// idle is for an end with no work in flight. It returns nil when ctx ends or a stop request comes.
func (m *mailbox) idle(ctx context.Context) error {
	if _, err := m.work.cq.Wait(ctx, m.completions[:]); err != nil {
		if errors.Is(err, context.Cause(ctx)) {
			return nil
		}
		return err
	}
	if err := m.handle(&m.completions[0]); err != nil {
		return err
	}
	if m.hasMessage {
		return errOutOfTurn
	}
	return nil
}

// collect handles one completion. Taking no more leaves the flush that follows the peer's last
// message for the step that it really ends.
func (m *mailbox) collect() error {
	if _, err := m.work.next(m.completions[:]); err != nil {
		return err
	}
	return m.handle(&m.completions[0])
}

// handleOthers takes what a loop has met, where the peer may send only notices.
func (m *mailbox) handleOthers(others []verbs.Completion) error {
	for i := range others {
		if err := m.handle(&others[i]); err != nil {
			return err
		}
	}
	if m.hasMessage && (!m.gotGoodbye() || m.role == Client && !m.warming) {
		return errOutOfTurn
	}
	return nil
}

func (m *mailbox) handle(c *verbs.Completion) error {
	switch {
	case c.Status != verbs.Success:
		return m.work.completionError(c)
	case c.Op == verbs.OpRecv:
		return m.take(c)
	}
	m.work.outstanding--
	if _, length := splitWorkID(c.ID); c.Op != verbs.OpSend || length > 0 && !m.sentGoodbye {
		m.count(c, length)
	}
	return nil
}

// take handles a message that has arrived.
func (m *mailbox) take(c *verbs.Completion) error {
	_, inbox := splitWorkID(c.ID)
	message := m.inboxes[inbox].Bytes[:c.Length]
	if err := m.gpu.CopyOut(message); err != nil {
		return err
	}
	switch n := decodeNotice(message); {
	case n.kind == stopRequest && m.role == Client && m.peer == krpingdPeer && !m.askedToStop:
		m.askedToStop = true
		return m.postReceive(inbox)
	case n.kind == credit && m.takesCredits:
		m.credits++
		return m.postReceive(inbox)
	case n.kind == goodbye && m.peerIsKrpingd(), n.kind == warmedUp && m.peerIsKrpingd() && m.warming,
		(n.kind == stoppedEndless || n.kind == stoppedEarly) && m.stop.sent.Load():
		m.peerGoodbye = n
	default:
		m.count(c, c.Length)
	}
	switch {
	case c.Length != messageSize:
		return errno.Errorf(unix.EPROTO, "Received bogus data, size %d: every message of a ping has %d bytes", c.Length, messageSize)
	case m.hasMessage:
		return errOutOfTurn
	}
	if m.peer == foreignPeer && !m.stop.heard.Load() {
		if err := checkNotPerftest(message); err != nil {
			return err
		}
	}
	m.hasMessage, m.invalidated = true, c.Invalidated
	copy(m.message[:], message)
	if err := m.postReceive(inbox); err != nil {
		return err
	}
	if !m.stop.heard.Load() {
		m.stop.heard.Store(true)
		m.stop.sendIfDue(m.work.qp)
	}
	return nil
}

// count is not called for notices, so that the counters and the trace stay the module's.
func (m *mailbox) count(c *verbs.Completion, length int) {
	m.log.traceCompletion(c)
	m.meter.AddCompletion(c.Op, length)
}
