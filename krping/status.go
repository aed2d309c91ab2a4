package krping

import (
	"net/netip"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// Status is a snapshot of a test. After Run has returned, it is final.
type Status struct {
	// Name and Background are the options for the program that runs the test.
	Name       string
	Background bool
	// Standing marks a server with the persist option. Its figures add up those of its Clients
	// that have ended.
	Standing bool
	Clients  Clients

	// A server may take some of these from its client.
	Role     Role
	Kind     Kind
	Size     int
	MemMode  MemMode
	Validate bool

	// Op and QPs are set for bw: "write", "read" or "send", and the number of connections.
	Op  string
	QPs int

	// Retries marks a client with retry, and Failures counts the attempts that it has lost.
	Retries  bool
	Failures int
	// Connected is false while a server listens or a client connects. After a failure it is false until
	// an iteration has completed, since a link may connect and carry nothing.
	Connected bool
	// Device, Local and Peer are empty until they are known.
	Device      string
	Local, Peer netip.AddrPort
	// Path is that of the first connection.
	Path verbs.Path
	// Place says which CPUs and which GPU the first connection uses. It is zero on a software device.
	Place Place

	// Iterations counts the pings that have completed, or the operations of a benchmark. Its passive
	// end learns the number when a krpingd client ends.
	Iterations uint64
	// PayloadBytes is what they are known to have delivered, both directions added.
	PayloadBytes uint64
	// HasWarmedUp says that data has arrived in a warm-up, which is in no figure.
	HasWarmedUp bool
	// Elapsed is the time from the start of the first to the end of the last, or to now.
	Elapsed  time.Duration
	Counters Counters
	// Transport is nil unless the device counts its packets.
	Transport *verbs.PacketCounters
}

type (
	// Counters has the bytes and the messages of the Sends, Receives, Writes and Reads that this end has completed.
	Counters = stats.Counters
	// Place has the list of CPUs, their NUMANode if they have only one, and the PCI address of the GPU.
	Place = harness.Place
	// Clients counts how the tests of a standing server's clients have ended.
	Clients = stats.Clients
	// Latency has the Min, P50, P99, P999 and Max of the times of whole iterations. The percentiles are within 1%.
	Latency = stats.Latency
)

// Status may be called at any time, from any goroutine.
func (t *Test) Status() Status {
	p := &t.progress
	clients := p.clients.Clients() // first, so that the figures include all that it counts
	p.mu.Lock()
	defer p.mu.Unlock()
	status, figures := p.status, p.meter.Figures()
	status.Connected = status.Connected && (status.Failures == 0 || figures.Iterations > p.earlier.Iterations)
	status.Iterations, status.PayloadBytes, status.Elapsed = figures.Iterations, figures.Payload, figures.Elapsed
	status.Counters, status.Transport, status.Clients = figures.Counters, figures.Transport, clients
	status.HasWarmedUp = figures.HasUncounted
	return status
}

// Latency returns the figures so far, and false if nothing has been timed.
func (t *Test) Latency() (Latency, bool) {
	latency := t.progress.meter.Latency()
	return latency, latency.Max > 0
}

// describe shows what test c is.
func (s *Status) describe(c *config) {
	s.Kind, s.Size = c.kind(), c.size
	if s.Kind == Bandwidth {
		s.Op, s.QPs = opNames[c.streamOp()], c.connections()
	}
}

// progress is the part of a test that other goroutines read.
type progress struct {
	meter   stats.Meter
	clients harness.Standing

	mu sync.Mutex
	// status has no figures.
	status Status
	// earlier is the figures of the attempts that have failed.
	earlier stats.Figures
}

func (p *progress) update(change func(*Status)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.status)
}

// attempt returns the iterations and the time since the last failure.
func (p *progress) attempt() (iterations uint64, elapsed time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	figures := p.meter.Figures()
	return figures.Iterations - p.earlier.Iterations, figures.Elapsed - p.earlier.Elapsed
}

// endBurst lets the next burst count from 0, and returns the iterations of this one.
func (p *progress) endBurst() uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	before := p.earlier.Iterations
	p.earlier = p.meter.Figures()
	return p.earlier.Iterations - before
}

// failAttempt lets the next attempt count from 0, and returns the number of failures so far.
func (p *progress) failAttempt() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.earlier = p.meter.Figures()
	p.status.Connected = false
	p.status.Failures++
	return p.status.Failures
}
