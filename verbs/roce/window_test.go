package roce

import (
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/roce/internal/rc"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

func offerOf(mark string, buffer uint32) wire.Message {
	return wire.Message{Attribute: wire.DREP, PrivateData: binary.BigEndian.AppendUint32([]byte(mark), buffer)}
}

// largest returns the size to which a window would grow on a path with no queue.
func (w *window) largest() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	trial := w.PathWindow
	for round := range 1000 {
		trial.Update(rc.Feedback{RoundTrip: 1}, true, 1<<50+time.Duration(round)*time.Second)
	}
	return trial.Size()
}

func (w *window) isSettled() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.offers.settled
}

func TestAnOfferIsAnsweredAndLimitsTheWindow(t *testing.T) {
	s := newScene(t, Config{})
	l := s.listen()
	q, reply := s.acceptFrom(l, rawID)
	own := q.socket.buffer
	for offered, want := range map[uint32]int{0: leastBuffer, 100_000: 100_000, 1<<32 - 1: own} {
		s.tell(offerOf(offerMark, offered))
		answer := s.awaitMessage(wire.DREP).PrivateData
		testenv.Equal(t, "the answer", string(answer[:len(answerMark)+4]), string(offerOf(answerMark, uint32(own)).PrivateData))
		testenv.Equal(t, "the largest window", q.window.largest(), shareOf(want))
	}

	testenv.Equal(t, "being settled", q.window.isSettled(), true)
	s.acceptFrom(l, rawID+1)
	testenv.Equal(t, "being settled after a new connection", q.window.isSettled(), false)

	stranger := s.withNewPeer()
	stranger.tell(offerOf(offerMark, 0))
	s.ping(reply.QPN, reply.PSN)
	testenv.Equal(t, "the strays", s.device.drops.stray.Load(), 1)
}

func TestAPeerThatAnswersNoOfferIsANIC(t *testing.T) {
	s := newScene(t, Config{})
	q, cq, reply := s.connected()
	own, _ := q.(*qp)
	const localDMAKey = 0xff
	write := verbs.SendRequest{Op: verbs.OpWrite, Local: []verbs.SGE{{Bytes: make([]byte, 16<<10), Key: localDMAKey}}}
	testenv.Eventually(t, "the last offer", func() bool {
		_, err := q.PostSend([]verbs.SendRequest{write})
		testenv.Must(t, err)
		last, _ := s.await(wire.WriteLast)
		s.write(s.packet(wire.Header{Opcode: wire.Acknowledge, QPN: reply.QPN, PSN: last.PSN, Syndrome: wire.ACK}))
		testenv.Equal(t, "the status", s.status(cq), verbs.Success)
		return own.window.isSettled()
	})
	testenv.Equal(t, "the largest window", own.window.largest(), shareOf(own.socket.buffer))
	testenv.Equal(t, "taking it for a roce0", own.window.peerIsRoce0.Load(), false)
}

// The peer has no window, asks for an ACK every 256 packets, and has no timer at all. Each of its bursts comes
// while the socket is not read, so each but the last loses its end.
func TestABurstFromANICNeedsNoTimeout(t *testing.T) {
	const packets, mtu = 1024, 1024
	s := newScene(t, Config{})
	q, reply := s.acceptFrom(s.listen(), rawID)
	memory := make([]byte, packets*mtu)
	mr, err := q.PD.Register(memory, verbs.LocalWrite|verbs.RemoteWrite)
	testenv.Must(t, err)
	q.socket.mu.Lock()
	testenv.Must(t, q.socket.set(unix.SOL_SOCKET, unix.SO_RCVBUF, stockBuffer/2))
	q.socket.buffer = stockBuffer
	q.socket.mu.Unlock()

	series, payload, bursts := wire.Series{First: wire.WriteFirst, Middle: wire.WriteMiddle, Last: wire.WriteLast}, make([]byte, mtu), 0
	for next := 0; next < packets; bursts++ {
		q.socket.mu.Lock()
		for i := next; i < packets; i++ {
			binary.BigEndian.PutUint32(payload, uint32(i))
			s.write(s.packetWith(wire.Header{
				Opcode: series.At(i, packets), QPN: reply.QPN, PSN: reply.PSN.Add(i), AckRequest: i%256 == 255,
				Addr: mr.Remote().Addr, Key: uint32(mr.Remote().Key), Length: packets * mtu,
			}, payload))
		}
		q.socket.mu.Unlock()
		for isAnswered := false; !isAnswered; {
			answer, _ := s.await(wire.Acknowledge)
			next = answer.PSN.Sub(reply.PSN)
			if answer.Syndrome == wire.ACK {
				next++
			}
			isAnswered = next == packets || answer.Syndrome == wire.NAKSequence
		}
	}

	counters, _ := q.Packets()
	for i := range packets {
		testenv.Equal(t, "the number in a packet", binary.BigEndian.Uint32(memory[i*mtu:]), uint32(i))
	}
	testenv.Equal(t, "the NAKs", counters.NAKsSent.Sequence, uint64(bursts-1))
	testenv.Equal(t, fmt.Sprintf("having overflowed and sent CNPs, with %+v", counters), bursts > 1 && counters.CNPsSent > 0 && s.device.drops.overflows.Load() > 0, true)
}
