package perftest

// The sender of a datagram never learns whether it arrived. So in a bandwidth test between krpingd ends, each receiver tells
// its own rate, and the sender shows no more than that. The rate of each interval of an endless test comes in a frame.
// The rate of the whole measurement is an exchange of rows at its end.

import (
	"math"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
)

// receipts is guarded by the measurement's lock.
type receipts struct {
	// peersRate is that of this end's datagrams at the peer, in messages a second.
	peersRate float64
	// receiptsUsed counts the peer's frames that have gone into a row. hasToldRate is for the interval in hand.
	receiptsUsed uint64
	hasToldRate  bool
}

// swapsReceipts reports whether the ends tell each other the rate at which datagrams have arrived.
func (t *test) swapsReceipts() bool {
	return t.datagrams && !t.isLatency && t.peer.isKrpingd() && t.peer.extras.GivesReceipts
}

// mayLoseUnseen reports whether the test can pass though some of this end's datagrams were lost.
// Its payload is then counted from the peer's receipts.
func (t *test) mayLoseUnseen() bool { return t.swapsReceipts() && t.sends() && t.iterations == 0 }

// receiveRate takes a span of the tally, and the same span of the inbound tally.
func (m *measurement) receiveRate(own, inbound span) float64 {
	if m.sends() {
		return m.inbound.rateOf(inbound)
	}
	return m.rateOf(own)
}

// swapReceipts follows the measurement.
func (m *measurement) swapReceipts() error {
	if !m.swapsReceipts() {
		return nil
	}
	theirs, err := m.exchangeRows(row{size: m.size, rate: m.receiveRate(m.all, m.inbound.all)})
	if err == nil {
		m.peersRate = theirs.rate
	}
	return err
}

// endInterval prints a row of an endless test. A sender of datagrams first waits for the receipt of that interval.
func (m *measurement) endInterval() {
	m.interval.late, m.inbound.interval.late = 0, 0 // The rate of the whole run may be long out of date, so it must not raise an interval's.
	if m.swapsReceipts() && m.receives() && !m.hasToldRate {
		m.hasToldRate = true
		m.side.tell(wire.CountFrame(wire.Receipt, math.Float64bits(m.receiveRate(m.interval, m.inbound.interval))))
	}
	if m.mayLoseUnseen() && m.news.receipts == m.receiptsUsed {
		return
	}
	m.peersRate, m.receiptsUsed, m.hasToldRate = m.news.peersRate, m.news.receipts, false
	interval := m.cut()
	r := m.bandwidthRow(interval, m.inbound.cut())
	m.countReceived(r, interval.elapsed)
	m.conclude(r, nil)
}

// countReceived adds the payload that a row stands for, if that could not be counted as it was sent.
func (m *measurement) countReceived(r row, elapsed time.Duration) {
	if m.mayLoseUnseen() {
		m.meter.Add(stats.Work{Payload: uint64(r.bytesPerSecond() * elapsed.Seconds())})
	}
}
