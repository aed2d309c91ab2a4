package session

import (
	"encoding/json"
	"math"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/verbs"
)

// State is where a session is in its life.
type State string

// The states. The last three are final.
const (
	Listening  State = "listening"
	Connecting State = "connecting"
	Running    State = "running"
	Passed     State = "passed"
	Stopped    State = "stopped"
	Failed     State = "failed"
)

// IsFinal reports whether the session has ended.
func (s State) IsFinal() bool { return s == Passed || s == Stopped || s == Failed }

// A Result is a session as users see it. Scripts depend on its JSON.
type Result struct {
	ID      uint64    `json:"id"`
	Parent  uint64    `json:"parent,omitempty"`
	Name    string    `json:"name,omitempty"`
	Tool    string    `json:"tool"`
	Command string    `json:"command"`
	User    User      `json:"uid"`
	Started time.Time `json:"started"`
	Host    string    `json:"host,omitempty"`
	Version string    `json:"version"`
	Progress
	Latency *Latency `json:"latency_us,omitempty"`
	Path    *Path    `json:"path,omitempty"`
	// PortCounters is set at the end, for a port that has any.
	PortCounters PortCounters `json:"port_counters,omitzero"`
	Errno        string       `json:"errno,omitempty"`
	Error        string       `json:"error,omitempty"`
}

// Progress is the part of a result that its job knows.
type Progress struct {
	State    State          `json:"state"`
	Test     string         `json:"test,omitempty"`
	Role     string         `json:"role,omitempty"`
	Device   string         `json:"device,omitempty"`
	Adapter  string         `json:"adapter,omitempty"`
	Local    netip.AddrPort `json:"local,omitzero"`
	Peer     netip.AddrPort `json:"peer,omitzero"`
	Size     int            `json:"size,omitempty"`
	Op       string         `json:"op,omitempty"`
	QPs      int            `json:"qps,omitempty"`
	MemMode  string         `json:"mem_mode,omitempty"`
	Validate bool           `json:"validate"`
	harness.Place

	Seconds        float64        `json:"seconds"`
	Iterations     uint64         `json:"iterations"`
	BytesPerSecond uint64         `json:"bytes_per_second"`
	Gbps           float64        `json:"gbps,omitempty"`
	Counters       stats.Counters `json:"counters"`
	// Failures counts the attempts that a client with retry has lost.
	Failures int `json:"failures,omitempty"`
	// Lost counts datagrams, at an end that knows how many were sent.
	Lost *uint64 `json:"lost,omitempty"`
	// Sizes has a row for each, of a test that runs several.
	Sizes []Size `json:"sizes,omitempty"`
	// Transport is set on a device that counts its packets.
	Transport *verbs.PacketCounters `json:"transport,omitempty"`
	// Clients is set for a standing server.
	Clients *stats.Clients `json:"clients,omitempty"`
	// Report is that of the doctor or of fabric, once the check is over.
	Report json.RawMessage `json:"report,omitempty"`

	// hasUncounted says that messages have arrived which are in no figure.
	hasUncounted bool
}

// A Size is the figures at one size of message.
type Size struct {
	Size       int      `json:"size"`
	Iterations uint64   `json:"iterations"`
	Gbps       float64  `json:"gbps"`
	Latency    *Latency `json:"latency_us,omitempty"`
}

// SetFigures fills in what a job's meter has counted.
func (p *Progress) SetFigures(f stats.Figures) {
	p.Iterations, p.Counters, p.Transport = f.Iterations, f.Counters, f.Transport
	p.hasUncounted = f.HasUncounted
	if f.Elapsed > 0 {
		p.Seconds = float64(f.Elapsed) / float64(time.Second)
		p.BytesPerSecond = uint64(math.Round(float64(f.Payload) / p.Seconds))
		p.Gbps = float64(f.Payload) * 8 / float64(f.Elapsed) // bits a nanosecond
	}
}

// Latency is in microseconds, for one whole iteration.
type Latency struct {
	Min  float64 `json:"min"`
	P50  float64 `json:"p50"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p999"`
	Max  float64 `json:"max"`
}

// NewLatency converts a summary, and returns nil for an empty one.
func NewLatency(s stats.Latency) *Latency {
	if s.Max == 0 {
		return nil
	}
	us := stats.Microseconds
	return &Latency{Min: us(s.Min), P50: us(s.P50), P99: us(s.P99), P999: us(s.P999), Max: us(s.Max)}
}

// Line returns the result as one line of JSON.
func (r Result) Line() []byte {
	line, _ := json.Marshal(r) // every field can be encoded
	return append(line, '\n')
}
