// Package agent does on one host what the doctor and fabric ask of it, and decides nothing.
//
// This file lists the methods. The same methods are served inside the asking process, by a doctor's listener, by the
// program that fabric launches on each host, and by a daemon. A listener serves only the methods of a link's far end,
// and checks more, because anybody can reach it.
package agent

import (
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// The methods of a cluster's test.
const (
	// Describe returns the host's snapshot. Its request is the device that the user has named, or is empty.
	Describe rpc.Method[string, host.Snapshot] = "describe"
	// Serve starts a server that lasts as long as the agent, and says where to reach it.
	Serve rpc.Method[ServeRequest, probe.Contact] = "serve"
	// Measure runs a series of probes, up to the first that fails.
	Measure rpc.Method[Series, SeriesResult] = "measure"
	// Trace returns the routers on the paths of flows.
	Trace rpc.Method[probe.TraceSpec, []probe.Traced] = "trace"
	// Reach reports whether the host of that name answers this host.
	Reach rpc.Method[string, Reachability] = "reach"
	// DescribeInside loads the libraries of the host's GPUs. RunLoops runs loops one after the other.
	DescribeInside rpc.Method[InsideRequest, host.Inside] = "inside"
	RunLoops       rpc.Method[[]Loop, []SeriesResult]     = "loops"
	// SetWatches and SetStreams start probes that last, and stop the probes of the previous call. An empty list starts no probe.
	SetWatches rpc.Method[[]probe.Spec, rpc.None] = "watches"
	SetStreams rpc.Method[[]probe.Spec, rpc.None] = "streams"
	// ReadLoad says how those probes are doing, and what the servers have received.
	ReadLoad rpc.Method[[]PortQuery, Reading] = "load"
)

// The methods of the check of one link. OpenLink comes first, and the other methods refer to the link that it has opened.
const (
	OpenLink  rpc.Method[LinkRequest, End]       = "link.open"
	CloseLink rpc.Method[On[rpc.None], rpc.None] = "link.close"
	// ReadRoute takes the MAC address that the other end has for this end, or an empty string.
	ReadRoute rpc.Method[On[string], host.Route] = "link.route"
	// OpenFlows opens flows in the place of any earlier flows, and JoinFlows tells them the flows of the other end.
	OpenFlows rpc.Method[On[probe.FlowSpec], probe.FlowAddrs] = "link.flows"
	JoinFlows rpc.Method[On[probe.FlowAddrs], rpc.None]       = "link.join"
	// Exchange counts the packets of the burst's batch that have arrived, and then sends the burst, which may be empty.
	Exchange     rpc.Method[On[probe.Burst], probe.Tally]  = "link.exchange"
	ReadCounters rpc.Method[On[CountersRequest], Counters] = "link.counters"
	// ReadFlows returns how many intact packets each flow has had in the latest batch.
	ReadFlows rpc.Method[On[rpc.None], []int] = "link.tally"
	// TraceFlows is Trace for a few of the open flows, which it names by their numbers. It closes the flows.
	TraceFlows rpc.Method[On[[]int], probe.Traced] = "link.trace"
	// ServeLink starts a server for the other end, and says where to reach it.
	ServeLink rpc.Method[On[rpc.None], probe.Contact] = "link.serve"
)

// The methods that only the near end of a link has.
const (
	// RunProbes runs a batch of probes, and returns their results in order.
	RunProbes rpc.Method[On[Batch], []probe.Result] = "link.probes"
	// StartStream starts endless probes, and returns their sum once they have done enough. They go on until StopStream.
	StartStream rpc.Method[On[Stream], probe.Result] = "link.stream"
	StopStream  rpc.Method[On[rpc.None], rpc.None]   = "link.stop"
)

// A ServeRequest says where a server listens. The port may be 0, for any port.
type ServeRequest struct {
	At   host.Endpoint
	Port uint16
	// IsForLoads makes room for many partners at once, who may stay as long as they like.
	IsForLoads bool `json:",omitempty"`
	// LoadsGPU has the loads arrive in the memory of the port's nearest GPU.
	LoadsGPU bool `json:",omitempty"`
}

// These are the largest message, and the most QPs of one probe, that the servers of a cluster's test take.
const (
	MaxProbeSize = 64 << 10
	MaxProbeQPs  = 8
)

// A Series is probes that run one after the other on one path.
type Series struct {
	probe.Path
	// Port and FollowsRoutes are those of the [host.Endpoint] from which the probes leave.
	Port          int  `json:",omitempty"`
	FollowsRoutes bool `json:",omitempty"`
	Stages        []probe.Traffic
	// Limit is the time for all stages together.
	Limit time.Duration
}

// A SeriesResult has a result for each stage that was begun.
type SeriesResult struct {
	Results []probe.Result
	// SignsOfLoss is how much [host.SignsOfLoss] has risen meanwhile.
	SignsOfLoss uint64 `json:",omitempty"`
}

// A LinkRequest opens one end of a link.
type LinkRequest struct {
	// Addr is this end's address. At the near end it may be invalid, and the route to Peer then chooses it.
	Addr netip.Addr `json:",omitzero"`
	Peer netip.Addr
	// Device is the device that the user has named, if any. A listener heeds only the name of a software device.
	Device string `json:",omitempty"`
	// IsFar says that this end serves, and the other end probes.
	IsFar bool `json:",omitempty"`
	// Port is the UDP port of a far end, whose server takes the next port. If it is 0, any ports are used. A listener uses its own.
	Port uint16 `json:",omitempty"`
	// LIDPort, unless empty, is the [host.Endpoint.PortName] of the InfiniBand port that is tested without IP.
	// Addr is then not needed. Peer is the GID of the other end, which a near end need not know.
	LIDPort string `json:",omitempty"`
	// IsOnlyPort says that the other host has one InfiniBand port. If this host has one too, its name does not matter.
	IsOnlyPort bool `json:",omitempty"`
	// Known, unless nil, is this end as an earlier snapshot has described it. The agent then takes no new snapshot.
	Known *host.Endpoint `json:",omitempty"`
}

// An End is one end of a link. A listener tells it to anybody, so it has only what concerns the address under test.
type End struct {
	Link int
	Host host.Snapshot `json:",omitzero"`
	// LIDPorts names the InfiniBand ports that can be tested if no device has the address. Only a near end has them.
	LIDPorts []string `json:",omitempty"`
	// LivePorts names the InfiniBand ports that are not down, and PortCount counts all. Only an end that is opened by its LID has them.
	LivePorts []string `json:",omitempty"`
	PortCount int      `json:",omitempty"`
	Addr      netip.Addr
	// NoRoute says why the near end cannot send to its peer.
	NoRoute string `json:",omitempty"`
	// Endpoint has no Device if no device has the address. On RoCE its PathMTU is set even for a software device.
	host.Endpoint
	HasDatagrams bool
}

// On is a request about a link that is open.
type On[Args any] struct {
	Link int
	Args Args
}

// A CountersRequest says which counters are wanted. Each field may be zero.
type CountersRequest struct {
	Medium         probe.Medium `json:",omitempty"`
	WithLinkErrors bool         `json:",omitempty"`
	// ServerPort is the port of the server whose TCP connections are to be counted.
	ServerPort uint16 `json:",omitempty"`
}

// Counters are those of one end of a link.
type Counters struct {
	host.Counters
	// Segments and Retransmissions are those of the TCP connections that are open to the server.
	Segments, Retransmissions uint64          `json:",omitempty"`
	LinkErrors                host.LinkErrors `json:",omitempty"`
	// DataMismatches counts the other end's probes in which this end's server got wrong data.
	DataMismatches uint64 `json:",omitempty"`
}

// A Batch is probes that run at once.
type Batch struct {
	Specs []probe.Spec
	// Stagger is the longest that a probe waits for the one before it to end or, in a stream, to connect.
	// The server of rping mixes up requests that arrive together.
	Stagger time.Duration
}

// A Stream is a batch of endless probes.
type Stream struct {
	Batch
	// The stream has done enough at EnoughPackets, or after Limit. If the device counts no packets,
	// each iteration is taken to have PacketsPerIteration.
	EnoughPackets, PacketsPerIteration uint64
	Limit                              time.Duration
}
