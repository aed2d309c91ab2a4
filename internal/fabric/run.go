package fabric

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/topology"
)

// Options say what to test.
type Options struct {
	Hosts    []string
	Networks []netip.Prefix
	// Device, unless empty, is the only one.
	Device string
	// Classes has the traffic classes that the user has named, and InUse those that the user's jobs would use.
	Classes, InUse []host.Class
	IsQuick        bool
	// Parallel, unless 0, is the most pairs at once.
	Parallel int
	Bounds   report.Bounds
	// Loads has the patterns that follow the tests of pairs. Duration, unless 0, is the time for all of them together.
	Loads    []report.Pattern
	Duration time.Duration
	// LoadsGPUs has the loads use GPU memory, and SkipsGPUs leaves the GPUs out altogether.
	LoadsGPUs, SkipsGPUs bool
	// Baseline and Retested are earlier reports. Each may be nil.
	Baseline, Retested *report.Report
	// Args is the command line after the program's name, for the report and for cures.
	Args []string
	// Topology has what the user's files say about the switches.
	Topology topology.Files
	// Started is when the launch began.
	Started time.Time
	// Progress is called very often. total is 0 where it is not known.
	Progress func(step string, done, total int)

	// interrupted is the report of a try whose launcher broke under load, and loadedFor is how long the loads have run in such tries.
	interrupted *report.Report
	loadedFor   time.Duration
	// lastHeard says when each host last answered under load, in any try.
	lastHeard map[string]time.Time
}

// A Cluster is the hosts under test. Its methods are called on many goroutines, but for one port only one at a time.
// The error for a host that has gone is a *rpc.LostError.
type Cluster interface {
	// Arrivals gives each host once.
	Arrivals() <-chan Arrival
	// Describe has a host describe itself again.
	Describe(ctx context.Context, name string) (Description, error)
	// Reach asks one host whether another answers it.
	Reach(ctx context.Context, name, other string) (agent.Reachability, error)
	// Serve starts the server of an endpoint.
	Serve(ctx context.Context, name string, at host.Endpoint) (probe.Contact, error)
	Measure(ctx context.Context, name string, test Test) (Figures, error)
	Trace(ctx context.Context, name string, spec probe.TraceSpec) ([]probe.Traced, error)
	// Names looks up the names of switches.
	Names(ctx context.Context, addrs []netip.Addr) map[netip.Addr]string
	// Survey, CountFlows and Examine are the doctor's. The Cluster supplies the agents of the two members.
	Survey(ctx context.Context, near, far doctor.Member, plan doctor.SurveyPlan) ([2]doctor.Surveyed, error)
	CountFlows(ctx context.Context, near, far doctor.Member, firstPort uint16, plan doctor.SurveyPlan) (doctor.FlowCounts, error)
	Examine(ctx context.Context, near, far doctor.Member, class host.Class) ([]finding.Finding, error)
	// TestLoopback is the doctor's, on the host that the plan names.
	TestLoopback(ctx context.Context, plan doctor.LoopbackPlan) (*doctor.Loopback, error)
	// SetWatches, SetStreams and ReadLoad are the agent's.
	SetWatches(ctx context.Context, name string, specs []probe.Spec) error
	SetStreams(ctx context.Context, name string, specs []probe.Spec) error
	ReadLoad(ctx context.Context, name string, queries []agent.PortQuery) (agent.Reading, error)
}

// An Arrival is what a host says of itself, or why it says nothing.
type Arrival struct {
	Host, Version string
	Description
	Err error
}

// A run measures a cluster, and stores what it learns in its model.
type run struct {
	*model
	cluster Cluster
}

// A model is all that is known about a cluster. It has no access to the cluster, so its methods do no I/O:
// they plan which pairs to test next, judge the results, and write the findings.
type model struct {
	Options
	baseline baseline

	hosts map[string]*node
	// awaited counts the hosts that have yet to arrive.
	awaited   int
	kernels   map[string]*kernel
	endpoints []*endpoint
	rails     []*rail
	results   map[pair]*result
	// gaps says why a pair could not be tested.
	gaps        map[pair]string
	blamedLinks map[pair]bool
	// clock orders the tests. It is the only part of the model that their goroutines change.
	clock *atomic.Int64

	// isSurveyOnly leaves out the measurement of speed. sweepEffort and sweepName are those of the sweep of all pairs.
	isSurveyOnly bool
	sweepEffort  effort
	sweepName    string

	findings []located
	checks   []string
	// byLID says, for the name of each InfiniBand port, whether it is tested without IP.
	byLID map[string]bool
	// classes has a model for each further traffic class that was tested.
	classes []*model
	// stopped is why the run has ended early, if it has.
	stopped error
}

func newModel(options Options) *model {
	return &model{
		Options: options, baseline: newBaseline(options.Baseline), hosts: make(map[string]*node), kernels: make(map[string]*kernel),
		results: make(map[pair]*result), gaps: make(map[pair]string), blamedLinks: make(map[pair]bool), byLID: make(map[string]bool),
		clock: new(atomic.Int64), sweepEffort: routine, sweepName: "testing pairs",
	}
}

// Run tests a cluster. If ctx ends, the report has what is known by then. The error says that the test is too large,
// or that the topology is that of another cluster.
func Run(ctx context.Context, cluster Cluster, options Options) (*report.Report, error) {
	r := &run{cluster: cluster, model: newModel(options)}
	for i, name := range options.Hosts {
		r.hosts[name] = &node{name: name, index: i}
	}
	// Most hosts are tested while the last ones are still awaited.
	r.awaited = len(options.Hosts)
	for isFirst := true; r.awaited > 0 && ctx.Err() == nil; isFirst = false {
		r.place(r.gather(ctx, isFirst))
		if err := cmp.Or(r.checkSize(), r.checkTopology()); err != nil {
			return nil, err
		}
		r.serve(ctx)
		r.testRails(ctx)
	}
	r.compareWithPortRates(ctx)
	r.testOtherClasses(ctx)
	r.testGPUs(ctx)
	r.findRisenLinkErrors(ctx)
	r.askAboutLostHosts(ctx)
	r.testUnderLoad(ctx)
	r.stopped = context.Cause(ctx)
	return r.report(), nil
}

func (r *model) note(format string, args ...any) {
	r.checks = append(r.checks, fmt.Sprintf(format, args...))
}
