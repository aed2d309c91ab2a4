// Package attach is how a command works through a daemon that is already running.
//
// A session is run through the daemon's tree (run.go), wherever that can be seen. What needs no tree goes by a Unix socket
// (socket.go). That has an abstract name, and so reaches just as far as UDP port 4791 does: one network namespace.
package attach

import (
	"net/netip"
	"time"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/session"
)

// The private files of the tree.
const (
	// StatusFile has a Status.
	StatusFile = ".status"
	// RunFolder has a folder for any token. A write to its RunFile is one to krping, and a write to its StopFile stops that
	// session with the line as the cause. A file that is named by a number has an Output: the events from that one on.
	RunFolder = ".attach"
	RunFile   = "run"
	StopFile  = "stop"
)

// A Status is what a daemon is doing.
type Status struct {
	PID      int
	Sessions []session.Result
	// Mesh is nil without one.
	Mesh *Mesh
}

// Mesh is a node's part of one.
type Mesh struct {
	Source, SourceError, Self string
	Hosts                     int
	Probes                    []Probe
	// PortError says why the node has no port to probe from.
	PortError string
}

// A Probe has a Cause and a Failure if it has failed and is still down. A figure that was not measured is 0.
type Probe struct {
	Peer, Device   string
	Addr           netip.Addr
	IsUp           bool
	Cause, Failure string
	Latency        time.Duration
	Gbps           float64
}

// An Event is a line of a session's log, or else the final result of that session or of one of its clients.
type Event struct {
	Level  zerolog.Level
	Line   string          `json:",omitempty"`
	Result *session.Result `json:",omitempty"`
}

// Output has Now once the session has begun.
type Output struct {
	Events []Event
	Now    *session.Result
}

// An Op is what a Request asks for.
type Op string

// All but OpStatus are for roce0, whose port the daemon may hold.
const (
	OpStatus Op = "status" // gives a Status
	OpLink   Op = "link"   // gives a doctor.Report
	OpListen Op = "listen" // gives lines of text, until the connection is closed
	OpAgent  Op = "agent"  // makes the connection the standard streams of fabric's agent
)

// A Request is the first line on the socket.
type Request struct {
	Op Op
	// Device, unless empty, is the command's --device.
	Device string
	// Target is the link's far end, or the listener's address and port.
	Target doctor.Target
	// Host is the agent's name.
	Host string
}

// A Reply has an Answer, or else an Error.
type Reply[Answer Status | doctor.Report] struct {
	Answer *Answer
	Error  string
}
