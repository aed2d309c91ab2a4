package fabric

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/fabric/agent"
	"github.com/krpingd/krpingd/internal/fabric/report"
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
// The error for a host that has gone is a *launch.LostError.
type Cluster interface {
	// Arrivals gives each host once.
	Arrivals() <-chan Arrival
	Serve(ctx context.Context, host string, addr netip.Addr) (agent.Server, error)
	Measure(ctx context.Context, host string, test agent.Test) (agent.Figures, error)
	Examine(ctx context.Context, near, far Address) ([]doctor.Finding, error)
}

// An Address is one port of a Cluster.
type Address struct {
	Host string
	Addr netip.Addr
}

// An Arrival is what a host says of itself, or why it says nothing.
type Arrival struct {
	Host, Version string
	agent.Description
	Err error
}

type run struct {
	Options
	cluster  Cluster
	baseline baseline

	hosts map[string]*host
	// awaited counts the hosts that have yet to arrive.
	awaited   int
	kernels   map[string]*kernel
	endpoints []*endpoint
	rails     []*rail
	results   map[pair]*result

	findings []finding
	checks   []string
}

// Run tests a cluster. Its error is that of ctx, or says why the test is too large.
func Run(ctx context.Context, cluster Cluster, options Options) (*report.Report, error) {
	r := &run{Options: options, cluster: cluster, baseline: newBaseline(options.Baseline), awaited: len(options.Hosts),
		hosts: make(map[string]*host), kernels: make(map[string]*kernel), results: make(map[pair]*result)}
	for i, name := range options.Hosts {
		r.hosts[name] = &host{name: name, index: i}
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

func (r *run) note(format string, args ...any) {
	r.checks = append(r.checks, fmt.Sprintf(format, args...))
}
