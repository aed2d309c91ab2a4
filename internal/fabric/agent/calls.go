// Package agent is what runs on each host of a fabric test, and the calls by which the coordinator drives it.
//
// An agent finds its ports (ports.go), keeps a krping server on each and measures the way to other agents' (measure.go),
// and takes either part in the doctor's check of a link (examine.go). It decides nothing.
package agent

import (
	"encoding/json"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/verbs"
)

// A request has one of its fields.
type request struct {
	Describe *Selection `json:",omitempty"`
	Serve    *serving   `json:",omitempty"`
	Measure  *Test      `json:",omitempty"`
	Examine  *step      `json:",omitempty"`
	Respond  *step      `json:",omitempty"`
}

// A Selection says which ports to test, and how.
type Selection struct {
	// Device, unless empty, is the only one. Networks, unless empty, hold the only addresses.
	Device   string
	Networks []netip.Prefix
	// Port is that of the servers, or 0 for any.
	Port uint16
}

// A Description is what a host says of itself.
type Description struct {
	// Hosts with one Kernel share its CPUs, as containers do. With one Stack too they are the same host.
	Kernel, Stack string
	CPUs          int
	Ports         []Port
	// Findings are those of its own checks.
	Findings []doctor.Finding
}

// A Port is one network interface, with the address and the device by which it is tested.
type Port struct {
	Addr      netip.Prefix
	Interface string
	MTU       int
	Gbps      float64

	Device    string
	Number    int
	Transport verbs.Transport
	Firmware  string
	Kind      Kind
	// IsUnusable says that one of the host's findings rules out any test.
	IsUnusable bool
}

// Kind says how a port came by its device.
type Kind string

// The kinds of port.
const (
	NIC      Kind = "nic"
	Emulated Kind = "emulated" // a kernel device that is software
	Named    Kind = "named"    // one of krpingd's own, which the user has asked for
)

type serving struct{ Addr netip.Addr }

// A Server is a port's, once it listens.
type Server struct {
	Device    string
	Transport verbs.Transport
	Port      uint16
}

// A Test is the way from one port to the server of another.
type Test struct {
	From netip.Addr
	To   netip.AddrPort
	// IsThorough has it run for longer, and wait for longer.
	IsThorough bool `json:",omitempty"`
}

// patience is how long a test waits for an answer.
func (t Test) patience() time.Duration {
	if t.IsThorough {
		return 3 * time.Second
	}
	return time.Second
}

// limit is how long all of it may take.
func (t Test) limit() time.Duration { return 5 * t.patience() }

// Figures are the outcome of a Test. What was not measured is 0.
type Figures struct {
	LatencyUS float64 `json:",omitempty"`
	Gbps      float64 `json:",omitempty"`
	// Repairs counts the signs that packets were lost. Some may be other traffic's.
	Repairs   uint64 `json:",omitempty"`
	Error     string `json:",omitempty"`
	IsCorrupt bool   `json:",omitempty"`
}

// A step is one exchange in the check of a link. Each end has one check at a time for each of its addresses.
type step struct {
	Own netip.Addr
	// Peer is set in the first step. The responder's last has no Message.
	Peer    netip.Addr      `json:",omitzero"`
	Message json.RawMessage `json:",omitempty"`
}

// A turn is the examiner's next question, or else its findings.
type turn struct {
	Question json.RawMessage  `json:",omitempty"`
	Findings []doctor.Finding `json:",omitempty"`
}
