// Package attach is how a command works through a daemon that is already running.
//
// The command calls the daemon by package rpc. The connection is the daemon's Unix socket where that can be reached.
// The socket has an abstract name, so it reaches just as far as UDP port 4791 does: one network namespace.
// From any other namespace the connection is a file of the daemon's tree.
package attach

import (
	"net/netip"
	"time"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
)

// These entries of the tree are not listed.
const (
	// SocketLink is a symbolic link whose target is the name of the daemon's socket.
	SocketLink = ".socket"
	// StreamFile is a connection to the daemon for whoever opens it.
	StreamFile = ".rpc"
)

// The daemon serves these methods, and those of package agent.
const (
	ReadStatus rpc.Method[rpc.None, Status] = "status"
	// HoldsRoCEPort reports whether the daemon keeps every other process from using roce0 between hosts.
	// It takes the caller's build. A daemon that holds the port and cannot do the work of that build gives an error.
	HoldsRoCEPort rpc.Method[build.ID, bool] = "holds-roce-port"

	// StartSession starts a session, which is stopped if the connection ends. A connection has one session at a time.
	StartSession rpc.Method[Command, rpc.None] = "session.start"
	// ReadOutput returns as soon as the session has output or is over, or else after the given time.
	ReadOutput rpc.Method[time.Duration, Output] = "session.output"
	// StopSession takes the reason for the stop.
	StopSession rpc.Method[string, rpc.None] = "session.stop"
)

// A Status is what a daemon is doing. Its JSON is the output of krpingd status --json.
type Status struct {
	PID      int              `json:"pid"`
	Sessions []session.Result `json:"sessions"`
	// Mesh is nil if the daemon has no mesh.
	Mesh *Mesh `json:"mesh,omitempty"`
}

// Mesh is this node's part of a mesh.
type Mesh struct {
	Source string  `json:"source"`
	Self   string  `json:"self"`
	Hosts  int     `json:"hosts"`
	Probes []Probe `json:"probes"`
	// SourceError says why the last good list is in use.
	SourceError string `json:"source_error,omitempty"`
	// DeviceError says why the node has no port to probe from.
	DeviceError string `json:"device_error,omitempty"`
	// ServerError says why the node's server does not listen.
	ServerError string `json:"server_error,omitempty"`

	// Host is the name that the node's alerts have.
	Host string `json:"host,omitempty"`
	// ClassProbes has the probes in further traffic classes. Probes has only those of the first class.
	ClassProbes []Probe `json:"class_probes,omitempty"`
	// PortsWithoutProbe has the ports of the node's NICs that probe no peer.
	PortsWithoutProbe []string `json:"ports_without_probe"`
	// DirectoryError says why the peers cannot ask the node for its ports.
	DirectoryError string       `json:"directory_error,omitempty"`
	SilentPeers    []SilentPeer `json:"silent_peers,omitempty"`
}

// A SilentPeer has not told its name and its ports, so it is probed only at its listed address.
type SilentPeer struct {
	Peer  string `json:"peer"`
	Error string `json:"error"`
}

// A Probe is the connection to one peer. A figure that was not measured is left out.
type Probe struct {
	Peer   string     `json:"peer"`
	Device string     `json:"device"`
	Addr   netip.Addr `json:"addr,omitzero"`
	IsUp   bool       `json:"up"`
	// Cause and Error are set if the probe has failed, and is still down.
	Cause     finding.Cause `json:"cause,omitempty"`
	Error     string        `json:"error,omitempty"`
	LatencyUS float64       `json:"latency_us,omitempty"`
	Gbps      float64       `json:"gbps,omitempty"`

	// Host and PeerDevice are the peer's names for itself and for its port. Interface is the one by which the probe leaves this node.
	Host       string `json:"host,omitempty"`
	PeerDevice string `json:"peer_device,omitempty"`
	Interface  string `json:"interface,omitempty"`
	// IsSoftware says that the device is iwarp0 or roce0, whose interface is chosen by the routes.
	IsSoftware bool `json:"software,omitempty"`
	// Class is "default", or a text such as "tos 106". IsOptional says that nothing is set up to use the class.
	Class      string `json:"class,omitempty"`
	IsOptional bool   `json:"optional,omitempty"`
}

// A Command is the command line of one of the daemon's programs.
type Command struct {
	Program string
	Args    []string
}

// An Event is a line of the session's log, or else the final result of one of its clients.
type Event struct {
	Level  zerolog.Level
	Line   string          `json:",omitempty"`
	Result *session.Result `json:",omitempty"`
}

// Output is what a session has done since the last Output.
type Output struct {
	Events []Event
	Now    session.Result
	// IsOver says that no further output follows. Now is then final, unless the session has been left in the background.
	IsOver bool
}
