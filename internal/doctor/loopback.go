package doctor

// The loopback test has each NIC talk to itself, so that nothing reaches the wire. One end has the memory under test, and
// the other has host memory near the NIC. The result is a matrix, in which a slow part shows as a row, a column or a block.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// A Cell is one NIC with one kind of memory, or with another NIC. It has at most one of NUMANode, GPU and Peer.
type Cell struct {
	NIC      string `json:"nic"`
	NUMANode *int   `json:"numa_node,omitempty"`
	GPU      string `json:"gpu,omitempty"`
	Peer     string `json:"peer,omitempty"`
	// Distance is set for a GPU, and CPUs lists the CPUs that the test could run on.
	Distance sysfs.Distance `json:"distance,omitempty"`
	CPUs     string         `json:"cpus,omitempty"`
	// IsNearest marks the NIC's nearest GPU.
	IsNearest bool `json:"nearest,omitempty"`
	// The NIC reads the memory under test for a Write, and writes that memory for a Read. Gbps is the lower of the two figures.
	Gbps      float64 `json:"gbps,omitempty"`
	WriteGbps float64 `json:"write_gbps,omitempty"`
	ReadGbps  float64 `json:"read_gbps,omitempty"`
	// IsSlow says that a finding rests on this figure.
	IsSlow bool   `json:"slow,omitempty"`
	Error  string `json:"error,omitempty"`

	loop    agent.Loop
	failure *probe.Failure
}

func (c *Cell) isHostMemory() bool { return c.GPU == "" && c.Peer == "" }

// column names what the NIC was tested with.
func (c *Cell) column() string {
	switch {
	case c.NUMANode != nil:
		return fmt.Sprint("node ", *c.NUMANode)
	case c.GPU != "":
		return "GPU " + strings.TrimPrefix(c.GPU, "0000:")
	}
	return cmp.Or(c.Peer, "host")
}

// A LoopbackPlan says what to test inside one host.
type LoopbackPlan struct {
	// Name is the host's, and Device is the device that the user has named, if any.
	Name, Device string
	Endpoints    []host.Endpoint
	WithGPUs     bool
	// IsNearestOnly tests each NIC only with host memory and its nearest GPU, and each GPU with its nearest NIC. It judges only the GPUs.
	IsNearestOnly bool
}

// A Loopback is the outcome of a LoopbackPlan.
type Loopback struct {
	Cells    []Cell
	Findings finding.List
	Checks   []string
	LeftOut  []finding.LeftOut
	// GPUs counts the GPUs whose memory has carried traffic.
	GPUs int
	// NoLibrary, unless empty, says why the library of the host's GPUs cannot be loaded.
	NoLibrary string
}

// loopRetests is how often a slow cell is measured again. Its best figures count, since other work can only lower them.
const loopRetests = 3

// TestLoopback returns an error only if ctx ends or the agent fails.
func TestLoopback(ctx context.Context, caller rpc.Caller, plan LoopbackPlan) (*Loopback, error) {
	inside, err := agent.DescribeInside.Call(ctx, caller, agent.InsideRequest{Device: plan.Device, WithGPUs: plan.WithGPUs}, 4*callLimit)
	if err != nil {
		return nil, err
	}
	m := &matrix{inspection: newInspection(plan.Name, inside, plan.Endpoints), isNearestOnly: plan.IsNearestOnly}
	m.checkGPUs()
	m.plan()
	for round, due := 0, m.cells; round <= loopRetests && len(due) > 0; round++ {
		if err := measureCells(ctx, caller, due); err != nil {
			return nil, err
		}
		due = m.dueAgain(round == 0)
	}
	m.judge()
	out, used := &Loopback{Findings: m.found, Checks: m.checks, LeftOut: m.leftOut}, make(map[string]bool)
	for _, c := range m.cells {
		if c.GPU != "" && c.Gbps > 0 {
			used[c.GPU] = true
		}
		c.Gbps, c.WriteGbps, c.ReadGbps = stats.Round(c.Gbps), stats.Round(c.WriteGbps), stats.Round(c.ReadGbps)
		out.Cells = append(out.Cells, *c)
	}
	out.GPUs = len(used)
	if i := slices.IndexFunc(inside.GPUs, func(g host.GPU) bool { return g.LacksLibrary }); i >= 0 {
		out.NoLibrary = inside.GPUs[i].Hidden
	}
	return out, nil
}

// A matrix is the cells of one host.
type matrix struct {
	*inspection
	isNearestOnly bool
	cells         []*Cell
}

func (m *matrix) add(c Cell, from, to host.Endpoint, memory probe.Memory) {
	const (
		pingSize, pings, depth = 16 << 10, 8, 64
		warmup, duration       = 10 * time.Millisecond, 60 * time.Millisecond
		gbpsPerQP              = 100
	)
	stream := probe.Traffic{Kind: krping.Bandwidth, Size: agent.MaxProbeSize, Depth: depth, Warmup: warmup, Duration: duration, Timeout: time.Second}
	stream.QPs = min(max(int(from.Gbps/gbpsPerQP), 1), agent.MaxProbeQPs)
	reads := stream
	reads.Op = verbs.OpRead
	ping := probe.Traffic{Kind: krping.Ping, Size: pingSize, Count: pings, Validate: true, Timeout: time.Second}
	c.NIC, c.loop = from.Device, agent.Loop{From: from, To: to, Memory: memory, Stages: []probe.Traffic{ping, stream, reads}}
	m.cells = append(m.cells, &c)
}

// plan goes column by column, so that the agent opens each GPU once.
func (m *matrix) plan() {
	ports := m.ports
	if m.isNearestOnly {
		ports = slices.DeleteFunc(slices.Clone(ports), func(e host.Endpoint) bool { return !isTestable(m.nearestOf(e)) })
	}
	m.planHostMemory(ports)
	for _, g := range m.GPUs {
		partners := m.partnersOf(g, ports)
		for _, e := range partners {
			nic := m.NIC(e.Device)
			m.add(Cell{GPU: g.Address, Distance: nic.DistanceTo(g.Slot), IsNearest: nic.Nearest == g.Address}, e, e, probe.Memory{GPU: g.Address})
		}
	}
	for i, to := range ports {
		for _, from := range ports[:i] {
			if !m.isNearestOnly && from.Transport == to.Transport && from.ByLID == to.ByLID && from.Addr().Is4() == to.Addr().Is4() {
				m.add(Cell{Peer: to.Device}, from, to, probe.Memory{})
			}
		}
	}
}

// partnersOf returns the NICs that a GPU is tested with.
func (m *matrix) partnersOf(g host.GPU, ports []host.Endpoint) []host.Endpoint {
	nics := slices.DeleteFunc(slices.Clone(ports), func(e host.Endpoint) bool { return e.Kind != host.NIC || !isTestable(&g) })
	if !m.isNearestOnly || len(nics) == 0 {
		return nics
	}
	if own := slices.DeleteFunc(slices.Clone(nics), func(e host.Endpoint) bool { return m.NIC(e.Device).Nearest != g.Address }); len(own) > 0 {
		return own
	}
	rank := func(e host.Endpoint) int { return m.NIC(e.Device).DistanceTo(g.Slot).Rank() }
	return []host.Endpoint{slices.MinFunc(nics, func(a, b host.Endpoint) int { return rank(a) - rank(b) })}
}

func (m *matrix) planHostMemory(ports []host.Endpoint) {
	if m.isNearestOnly || len(m.Nodes) < 2 {
		for _, e := range ports {
			var c Cell
			if len(m.Nodes) == 1 {
				c.NUMANode = &m.Nodes[0]
			}
			m.add(c, e, e, probe.Memory{})
		}
		return
	}
	for _, node := range m.Nodes {
		for _, e := range ports {
			m.add(Cell{NUMANode: &node}, e, e, probe.Memory{Node: &node})
		}
	}
}

func measureCells(ctx context.Context, caller rpc.Caller, cells []*Cell) error {
	var loops []agent.Loop
	for _, c := range cells {
		loops = append(loops, c.loop)
	}
	results, err := agent.RunLoops.Call(ctx, caller, loops, time.Duration(len(loops))*agent.LoopLimit+callLimit)
	if err == nil && len(results) != len(cells) {
		err = fmt.Errorf("the agent gave %d results for %d tests", len(results), len(cells))
	}
	for i := 0; i < len(cells) && err == nil; i++ {
		cells[i].record(results[i].Results)
	}
	return err
}

// record keeps the best figures, and never forgets wrong data.
func (c *Cell) record(results []probe.Result) {
	if c.failure != nil && c.failure.Cause == finding.Corruption {
		return
	}
	c.failure, c.Error = nil, ""
	if i := slices.IndexFunc(results, func(r probe.Result) bool { return !r.Passed() }); i >= 0 {
		c.failure = results[i].Failure
	} else if len(results) != len(c.loop.Stages) {
		c.failure = &probe.Failure{Cause: finding.Unexplained, Text: "the agent gave no result"}
	}
	if c.failure != nil {
		c.Error, c.Gbps, c.WriteGbps, c.ReadGbps = c.failure.Text, 0, 0, 0
		return
	}
	c.WriteGbps, c.ReadGbps, c.CPUs = max(c.WriteGbps, results[1].Gbps), max(c.ReadGbps, results[2].Gbps), results[1].CPUs
	c.Gbps = min(c.WriteGbps, c.ReadGbps)
}

// formatMatrix has a row for each NIC. A pair of NICs is measured once, and is shown in both of its rows.
func formatMatrix(cells []Cell) string {
	var rows, columns []string
	texts := make(map[[2]string]string)
	for _, c := range cells {
		if !slices.Contains(rows, c.NIC) {
			rows = append(rows, c.NIC)
		}
		if !slices.Contains(columns, c.column()) && c.Peer == "" {
			columns = append(columns, c.column())
		}
		text := fmt.Sprint(c.Gbps)
		switch {
		case c.Error != "":
			text = "-"
		case c.IsSlow:
			text = "!" + text
		}
		texts[[2]string{c.NIC, c.column()}], texts[[2]string{c.Peer, c.NIC}] = text, text
	}
	if len(rows) > 1 {
		columns = append(columns, rows...)
	}
	var text strings.Builder
	text.WriteString("Gb/s of each NIC with each memory and each other NIC (! slow, - no figure):\n")
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	_, _ = fmt.Fprintf(table, "\t%s\t\n", strings.Join(columns, "\t")) // A Builder cannot fail.
	for _, row := range rows {
		line := []string{row}
		for _, column := range columns {
			line = append(line, texts[[2]string{row, column}])
		}
		_, _ = fmt.Fprintf(table, "%s\t\n", strings.Join(line, "\t"))
	}
	_ = table.Flush()
	return text.String()
}
