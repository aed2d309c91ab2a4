package fabric

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

// Options say what to test.
type Options struct {
	Hosts    []string
	Networks []netip.Prefix
	// Device, unless empty, is the only one.
	Device  string
	IsQuick bool
	// Parallel, unless 0, is the most pairs at once.
	Parallel int
	Bounds   report.Bounds
	// Baseline may be nil.
	Baseline *report.Report
	// Started is when the launch began.
	Started time.Time
	// Progress is called very often. total is 0 where it is not known.
	Progress func(step string, done, total int)
}

// A Cluster is the hosts under test. Its methods are called on many goroutines, but for one port only one at a time.
// The error for a host that has gone is a *rpc.LostError.
type Cluster interface {
	// Arrivals gives each host once.
	Arrivals() <-chan Arrival
	// Serve starts the server of an endpoint, and returns its port.
	Serve(ctx context.Context, name string, at host.Endpoint) (uint16, error)
	Measure(ctx context.Context, name string, test Test) (Figures, error)
	// Examine has the doctor check a link. The Cluster supplies the agents of the two members.
	Examine(ctx context.Context, near, far doctor.Member) ([]finding.Finding, error)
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

	findings []located
	checks   []string
}

// Run tests a cluster. Its error is that of ctx, or says why the test is too large.
func Run(ctx context.Context, cluster Cluster, options Options) (*report.Report, error) {
	r := &run{cluster: cluster, model: &model{Options: options, baseline: newBaseline(options.Baseline), awaited: len(options.Hosts),
		hosts: make(map[string]*node), kernels: make(map[string]*kernel), results: make(map[pair]*result)}}
	for i, name := range options.Hosts {
		r.hosts[name] = &node{name: name, index: i}
	}
	// Most hosts are tested while the last ones are still awaited.
	for isFirst := true; r.awaited > 0 && ctx.Err() == nil; isFirst = false {
		r.place(r.gather(ctx, isFirst))
		if err := r.checkSize(); err != nil {
			return nil, err
		}
		r.serve(ctx)
		r.sweep(ctx, true)
		r.sweep(ctx, false)
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return r.report(), nil
}

func (r *model) note(format string, args ...any) {
	r.checks = append(r.checks, fmt.Sprintf(format, args...))
}
