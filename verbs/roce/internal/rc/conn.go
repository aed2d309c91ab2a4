// Package rc is InfiniBand's reliable transport: it turns the work of a QP into packets, and packets
// into completions. It has no socket, timer or goroutine, and is told the time, so a test can be its network.
//
// Each end is a requester, which sends its own work (requester.go) and reads the answers
// (completer.go), and a responder, which carries out the peer's (responder.go) and answers (response.go).
package rc

import (
	"time"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// Config is what the ends have agreed, and what this one allows.
type Config struct {
	MTU                 int
	PeerQPN             uint32
	SendPSN, ReceivePSN wire.PSN
	IRD, ORD            int
	// AckTimeout is the first wait for an answer. Each of Retries more is twice as long, up to about 2 s.
	AckTimeout time.Duration
	Retries    int
	// NoKeepalive is for a peer that may take no Writes.
	NoKeepalive bool
}

// CostOf is what packets with so many bytes of payload take at most of a socket's buffer, where Linux
// rounds each up to a power of two and adds its own records.
func CostOf(packets, bytes int) int { return 1024*packets + 2*bytes }

// A Conn is the transport of a connected QP, whose lock guards it. Times count from any fixed moment.
type Conn struct {
	Config
	qp       *soft.QP
	counters *verbs.PacketCounters
	err      error

	requester
	responder
}

// New starts the transport of a QP that has just been established.
func New(qp *soft.QP, config Config, counters *verbs.PacketCounters, now time.Duration) *Conn {
	start := config.SendPSN
	return &Conn{
		Config: config, qp: qp, counters: counters,
		requester: requester{
			transfers: provider.NewRing[transfer](qp.SendDepth() + 1), // and a keepalive
			unacked:   start, next: start, frontier: start, assigned: start,
			reads:    provider.NewRing[wire.PSN](config.ORD),
			recovery: recovery{congestionWindow: maxInFlight, lastHeard: now},
		},
		responder: responder{expected: config.ReceivePSN, responses: provider.NewRing[response](config.IRD + 1)},
	}
}

// Err is why the connection has failed, if it has. The caller must then end the QP.
func (c *Conn) Err() error { return c.err }

func (c *Conn) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

// Receive takes a packet whose ICRC is good. congested says that a switch has marked it.
func (c *Conn) Receive(h *wire.Header, payload []byte, congested bool, now time.Duration) {
	c.counters.Received++
	c.lastHeard = now
	if congested {
		c.counters.ECNMarks++
		c.AskToSlowDown(now)
	}
	switch {
	case c.err != nil:
	case h.Opcode.IsRequest():
		c.handleRequest(h, payload)
	case h.Opcode == wire.CNP:
		c.counters.CNPsReceived++
		c.slowDownOnce()
	default:
		c.handleResponse(h, payload, now)
	}
}

// Transmit adds packets to b for as long as it has room. It adds requests only until their
// cost has reached allowance, except for a probe. Only requests need the time.
func (c *Conn) Transmit(b *wire.Batch, allowance int, now time.Duration) {
	if c.responses.Len() > 0 {
		c.sendResponses(b)
	}
	if allowance > 0 || c.IsProbing() {
		c.sendRequests(b, allowance, now)
	}
	if c.owed != 0 || c.owesCNP {
		c.sendAcknowledgement(b) // This comes last, where its short packet can end a run.
	}
}

func (c *Conn) packetsFor(length int) int { return max((length+c.MTU-1)/c.MTU, 1) }

func countNAK(counters *verbs.NAKCounters, syndrome wire.Syndrome) {
	switch syndrome.Class() {
	case wire.NAKSequence:
		counters.Sequence++
	case wire.NAKNotReady:
		counters.NotReady++
	case wire.NAKInvalidRequest:
		counters.InvalidRequest++
	case wire.NAKRemoteAccess:
		counters.RemoteAccess++
	case wire.NAKRemoteOperation:
		counters.RemoteOperation++
	case wire.ACK:
	}
}
