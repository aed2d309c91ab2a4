package roce

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

func TestAPanicFailsOneConnection(t *testing.T) {
	for name, provoke := range map[string]func(*scene, *qp){
		"Timer":   func(_ *scene, q *qp) { q.timer.Reset(0) },
		"Backlog": func(_ *scene, q *qp) { q.socket.postpone(q) },
		"Packet":  func(s *scene, q *qp) { s.write(s.packet(wire.Header{Opcode: wire.WriteOnly, QPN: q.qpn})) },
		"Message": func(s *scene, q *qp) {
			s.tell(wire.Message{Attribute: wire.DREQ, LocalID: rawID, RemoteID: q.localID, QPN: q.qpn})
		},
		"Window": func(_ *scene, q *qp) { q.window.adjust(0, q, rc.Feedback{}, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, Config{})
			l := s.listen()
			broken, _ := s.acceptFrom(l, rawID)
			other, reply := s.acceptFrom(l, rawID+1)

			broken.Mu.Lock()
			broken.conn = nil // which makes even the disconnect panic
			provoke(s, broken)
			broken.Mu.Unlock()
			_, err := other.PostSend(nil) // which serves the window
			testenv.Must(t, err)
			select {
			case <-broken.Done():
			case <-s.ctx.Done():
			}
			testenv.Fails(t, broken.Err(), unix.EIO, "nil pointer dereference")
			s.ping(reply.QPN, reply.PSN)
		})
	}
}

// acceptFrom returns a QP that has accepted the peer's request with that ID, and its REP.
func (s *scene) acceptFrom(l verbs.Listener, id uint32) (*qp, wire.Message) {
	q, _ := s.newQP()
	s.tell(s.request(id))
	result := s.accept(s.next(l), q)
	reply := s.awaitMessage(wire.REP)
	for reply.RemoteID != id {
		reply = s.awaitMessage(wire.REP)
	}
	s.tell(wire.Message{Attribute: wire.RTU, LocalID: id, RemoteID: reply.LocalID})
	testenv.Must(s, <-result)
	return q.(*qp), reply
}
