package iwarp

import (
	"io"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// breakBatch makes the next transmission panic while it holds the PD.
func (s *subject) breakBatch(q *qp) {
	q.tx.batch = newBatch(false)
	q.tx.batch.refs = append(q.tx.batch.refs, regionRef{at: s.mr.Remote(), end: 1})
}

func TestAPanicFailsOneConnection(t *testing.T) {
	for name, provoke := range map[string]func(*qp, *rawPeer){
		"Timer": func(q *qp, _ *rawPeer) { q.afterUnlessReceived(0, func() {}) },
		"Reactor": func(_ *qp, p *rawPeer) {
			p.write(wire.AppendFrame(nil, wire.Header{Opcode: wire.OpWrite, Last: true}, nil, false))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSubjectOf(t, Config{}, 8)
			p, _ := s.accept(usualRequest(), verbs.ConnParams{})
			q := s.qp.(*qp)
			q.Mu.Lock()
			s.breakBatch(q)
			provoke(q, p)
			q.Mu.Unlock()

			testenv.Fails(t, s.ended(), unix.EIO, "panic: runtime error: index out of range")
			_, err := p.reader.ReadByte()
			testenv.Fails(t, err, io.EOF)
			testenv.Must(t, s.mr.Close()) // which waits for whoever holds the PD
		})
	}
}

func TestAPanicInAPostLeavesNoLockHeld(t *testing.T) {
	s := newSubjectOf(t, Config{}, 8)
	s.accept(usualRequest(), verbs.ConnParams{})
	q := s.qp.(*qp)
	q.Mu.Lock()
	s.breakBatch(q)
	q.Mu.Unlock()
	testenv.Fails(t, provider.Catch(func() { s.post() }), unix.EIO, "index out of range")
	testenv.Must(t, s.mr.Close())
}

func TestAPanicFailsOneListener(t *testing.T) {
	s := newSubjectOf(t, Config{}, 8)
	s.device.(*device).config.MaxHandshakes = 0 // so that it drops the oldest of none
	l := s.listen()
	p := dialRaw(t, l.Addr())
	_, err := l.Next(s.ctx)
	testenv.Fails(t, err, unix.EIO, "index out of range")
	_, err = p.reader.ReadByte()
	testenv.Fails(t, err, io.EOF)
}
