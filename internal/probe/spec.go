// Package probe runs the tests with which the doctor, fabric and the mesh measure a link.
//
// A [Spec] says what to send, and a [Result] says what happened. Both are plain data, so one host can plan a probe
// and another can run it. [Prober.Run] runs a probe once, [Prober.Watch] keeps one running, and [Prober.Serve] is the
// other end. All of them use a guarded device, so they keep within the process's limits and survive a stuck driver.
package probe

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe/bylid"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// A Spec describes one probe.
type Spec struct {
	Path
	Traffic
	Memory Memory `json:",omitzero"`
	// StartAt, unless zero, is when the probe begins to connect, by the clock of the host that runs it.
	StartAt time.Time `json:",omitzero"`
}

// Memory says where a probe has its data. The zero value is host memory near the NIC.
type Memory struct {
	// GPU is a PCI address, or "near".
	GPU string `json:",omitempty"`
	// Node is a NUMA node.
	Node *int `json:",omitempty"`
}

// A Path says where a probe's packets go.
type Path struct {
	Device string
	// From may be invalid, and then the route chooses the source.
	From netip.Addr `json:",omitzero"`
	To   netip.AddrPort
	// SourcePort, unless 0, selects the flow, as in [verbs.ConnParams]. On a RoCE NIC it becomes the flow label.
	SourcePort uint16     `json:",omitempty"`
	Class      host.Class `json:",omitzero"`
	// ByLID is nil unless the connection is made without IP. From and To then have the GIDs of the two ports.
	ByLID *bylid.Route `json:",omitempty"`
}

// A Contact is where a server can be reached.
type Contact struct {
	Addr netip.AddrPort
	// Mailbox is zero unless the server is reached by its LID.
	Mailbox verbs.QPAddress `json:",omitzero"`
}

// PathTo returns the path from an endpoint to a server.
func PathTo(server Contact, from host.Endpoint, class host.Class) Path {
	path := Path{Device: from.Device, From: from.Addr(), To: server.Addr, Class: class}
	if from.ByLID {
		path.ByLID = &bylid.Route{Local: localPath(from, class), MTU: from.PathMTU, Server: server.Mailbox}
	}
	return path
}

func localPath(e host.Endpoint, class host.Class) verbs.LocalPath {
	if class.Kind == host.SL {
		e.Local.ServiceLevel = int(class.Value)
	}
	return e.Local
}

// Traffic says what a probe sends. Each field means what it does in [krping.Config].
// A probe that has neither a Count nor a Duration runs until it is stopped.
type Traffic struct {
	Kind                       krping.Kind
	Op                         verbs.Opcode  `json:",omitempty"`
	Size, Count, QPs, Depth    int           `json:",omitempty"`
	Validate                   bool          `json:",omitempty"`
	Warmup, Duration, Interval time.Duration `json:",omitempty"`
	Timeout                    time.Duration
	AckTimeout                 time.Duration `json:",omitempty"`
}

// A Result is the outcome of a probe. A figure that was not measured is 0.
type Result struct {
	// Failure is nil if the probe passed.
	Failure     *Failure `json:",omitempty"`
	IsConnected bool     `json:",omitempty"`
	Iterations  uint64   `json:",omitempty"`
	// Bytes is the payload that is known to have arrived.
	Bytes uint64 `json:",omitempty"`
	// Took is the time of the whole probe, with its handshake. Latency is the median time of one iteration.
	Took, Latency time.Duration `json:",omitempty"`
	Gbps          float64       `json:",omitempty"`
	// CPUs lists the CPUs on which a probe of a NIC may have run.
	CPUs string `json:",omitempty"`
	// Packets is nil unless the device counts the packets of each connection.
	Packets *Packets `json:",omitempty"`
	// UsedSourcePort and UsedTOS say that the device has applied the Spec's SourcePort and its type of service.
	UsedSourcePort, UsedTOS bool `json:",omitempty"`
}

// Packets counts the packets of a probe's connections.
type Packets struct {
	Sent, Received uint64 `json:",omitempty"`
	// Gaps counts the times that either end has seen a packet missing from the sequence.
	Gaps, Timeouts, ChecksumErrors uint64 `json:",omitempty"`
}

// Add adds other to p.
func (p *Packets) Add(other Packets) {
	p.Sent += other.Sent
	p.Received += other.Received
	p.Gaps += other.Gaps
	p.Timeouts += other.Timeouts
	p.ChecksumErrors += other.ChecksumErrors
}

// Passed reports whether the probe has done all that its Spec asked for.
func (r Result) Passed() bool { return r.Failure == nil }

// FailedWith reports whether the probe has failed, and for this cause.
func (r Result) FailedWith(cause finding.Cause) bool {
	return r.Failure != nil && r.Failure.Cause == cause
}

// A Failure is why a probe has failed.
type Failure struct {
	Cause finding.Cause
	Text  string
	// IsRejection says that a server was there, and turned the probe away.
	IsRejection bool `json:",omitempty"`
	// IsPortTaken says that another program of this host has the UDP port of roce0.
	IsPortTaken bool `json:",omitempty"`
	// IsLimit says that a host lacked something that the probe needs, so the failure tells nothing about the link.
	IsLimit bool `json:",omitempty"`
}

func (f *Failure) String() string { return f.Text }

// Causes lists every cause that a probe's Failure can have.
func Causes() []finding.Cause {
	return []finding.Cause{
		finding.Unreachable, finding.MTUBlackHole, finding.NoListener, finding.Disconnected, finding.Corruption,
		finding.NoAddress, finding.PortDown, finding.Unexplained,
	}
}

// FailureOf returns the failure for the error of a test, or nil for nil.
func FailureOf(err error) *Failure {
	if err == nil {
		return nil
	}
	_, isRejection := errors.AsType[*verbs.RejectError](err)
	return &Failure{
		Cause: causeOf(err), Text: err.Error(), IsRejection: isRejection, IsPortTaken: errors.Is(err, verbs.ErrRoCEPortTaken),
		IsLimit: isRejection || IsLimit(err),
	}
}

// IsLimit reports whether an error says that a host has too little memory, too few descriptors or no free port.
func IsLimit(err error) bool {
	return slices.Contains([]unix.Errno{unix.ENOMEM, unix.EMFILE, unix.ENFILE, unix.EADDRINUSE, unix.EAGAIN}, errno.Of(err))
}

func causeOf(err error) finding.Cause {
	switch code := errno.Of(err); {
	case errors.Is(err, errStuck): // The fault is in this host, whatever the errno says.
		return finding.Unexplained
	case errors.Is(err, verbs.ErrNoGPUDirect):
		return finding.NoGPUDirect
	case errors.Is(err, unix.EBADMSG) || errors.Is(err, verbs.ErrBadCRC):
		return finding.Corruption
	case code == unix.ETIMEDOUT || code == unix.EHOSTUNREACH || code == unix.ENETUNREACH:
		return finding.Unreachable
	case code == unix.ECONNREFUSED:
		return finding.NoListener
	case code == unix.ECONNRESET || code == unix.ECANCELED || errors.Is(err, harness.ErrAnswered):
		return finding.Disconnected
	case code == unix.ENODEV || code == unix.ENETDOWN:
		return finding.PortDown
	}
	return finding.Unexplained
}
