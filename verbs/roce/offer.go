package roce

// RoCE has no word for the size of a receive buffer, since a NIC has none. So an end that has much to send makes an
// offer: it tells its peer the size of its own, and a roce0 answers with the same. An offer is a DREP for no
// connection, which any other peer drops. It needs no connection manager, so QPs that were connected by hand have it too.

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

const (
	// These start the private data. The size follows.
	offerMark, answerMark = "krpingd buf?", "krpingd buf="
	// A peer that acknowledges packets, and leaves so many offers unanswered, has no socket to overflow.
	maxOffers, offerEvery = 4, 10 * time.Millisecond
	// leastBuffer keeps a peer's word from closing the window.
	leastBuffer = 4 << 10
)

// offers is what a window knows of them.
type offers struct {
	// wanted says that enough has been in flight to make one worth its packet.
	wanted, settled bool
	made            int
	next            time.Duration
}

func (s *socket) sendOffer(p path, mark string) {
	_ = s.sendMessage(p, &wire.Message{Attribute: wire.DREP, PrivateData: binary.BigEndian.AppendUint32([]byte(mark), uint32(s.buffer))})
}

func (o *offers) areDue(now time.Duration) bool { return o.wanted && !o.settled && now >= o.next }

// reopenOffers is for a new connection, whose peer may be another process than the last one's.
func (w *window) reopenOffers() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.offers = offers{next: w.offers.next}
}

// offerIfDue follows a round trip, which shows that the peer is there to answer.
func (q *qp) offerIfDue(now time.Duration) {
	w := q.window
	w.mu.Lock()
	o := &w.offers
	isDue := o.areDue(now)
	if isDue && o.made == maxOffers {
		isDue, o.settled = false, true
		w.Limit(shareOf(q.socket.buffer))
	} else if isDue {
		o.made, o.next = o.made+1, now+offerEvery
	}
	w.mu.Unlock()
	if isDue {
		q.socket.sendOffer(q.path, offerMark)
	}
}

// takeOffer reports whether m is an offer or its answer, from a peer that has a connection.
func (s *socket) takeOffer(m *wire.Message, p path) bool {
	isOffer := bytes.HasPrefix(m.PrivateData, []byte(offerMark))
	if m.Attribute != wire.DREP || !isOffer && !bytes.HasPrefix(m.PrivateData, []byte(answerMark)) {
		return false
	}
	s.device.mu.Lock()
	w := s.windows[p.remote]
	s.device.mu.Unlock()
	if w == nil {
		return false
	}
	buffer := min(max(binary.BigEndian.Uint32(m.PrivateData[len(offerMark):]), leastBuffer), uint32(s.buffer))
	w.mu.Lock()
	w.offers.settled = true
	w.Limit(shareOf(int(buffer)))
	w.mu.Unlock()
	w.peerIsRoce0.Store(true)
	if isOffer {
		s.sendOffer(p, answerMark)
	}
	w.serve()
	return true
}
