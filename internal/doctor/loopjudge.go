package doctor

// This file names the slow part in a matrix. A path that is fast clears every part on it. It does no I/O.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

const (
	// slowShare is the part of the expected figure that a path must reach. A PCIe link that has lost a step has half.
	slowShare = 0.7
	// leastShareOfLimit is the part of its port's and its slot's rate that a NIC must reach, as in a test of a cluster.
	leastShareOfLimit = 0.5
	// pcieEfficiency is the part of a PCIe link's rate that is payload.
	pcieEfficiency = 0.84
)

func (m *matrix) where(matches func(*Cell) bool) []*Cell {
	return slices.DeleteFunc(slices.Clone(m.cells), func(c *Cell) bool { return c.Gbps == 0 || !matches(c) })
}

func bestOf(cells []*Cell) (gbps float64) {
	for _, c := range cells {
		gbps = max(gbps, c.Gbps)
	}
	return gbps
}

func (m *matrix) hostCells(nic string) []*Cell {
	return m.where(func(c *Cell) bool { return c.NIC == nic && c.isHostMemory() })
}

// expectedOf returns what a NIC should have with host memory: the best figure of the NICs that have its rate.
func (m *matrix) expectedOf(e host.Endpoint) (gbps float64) {
	for _, other := range m.ports {
		if other.Gbps == e.Gbps && other.Kind == e.Kind {
			gbps = max(gbps, bestOf(m.hostCells(other.Device)))
		}
	}
	if e.LimitGbps > 0 {
		gbps = min(gbps, e.LimitGbps)
	}
	return gbps
}

// isSlowNIC compares NICs with each other, and with their limits. Software has neither a steady figure nor a limit.
func (m *matrix) isSlowNIC(e host.Endpoint) bool {
	own := bestOf(m.hostCells(e.Device))
	return !m.isNearestOnly && e.Kind == host.NIC && own > 0 && (own < slowShare*m.expectedOf(e) || own < leastShareOfLimit*e.LimitGbps && !e.IsVirtual)
}

// expectedFor returns what a cell should have, or 0 if it cannot be judged. A far GPU or NUMA node is slow by design.
func (m *matrix) expectedFor(c *Cell) float64 {
	own, nic := bestOf(m.hostCells(c.NIC)), m.NIC(c.NIC)
	switch {
	case c.loop.From.Kind != host.NIC, c.Peer != "" && (m.isSlowNIC(c.loop.From) || m.isSlowNIC(c.loop.To)):
	case c.Peer != "":
		return min(own, bestOf(m.hostCells(c.Peer)))
	case c.GPU == "" && c.NUMANode != nil && *c.NUMANode == nic.Node:
		return own
	case c.GPU != "" && c.Distance == sysfs.SameSwitch, c.GPU == nic.Nearest && c.Distance == sysfs.UnknownDistance:
		g := m.GPUAt(c.GPU)
		own = max(own, bestOf(m.equallyFar(c))) // A slow link to the CPU lowers only the figure for host memory.
		return min(own, cmp.Or(pcieEfficiency*sysfs.PCIe{Speed: g.MaxSpeed, Width: g.MaxWidth}.Gbps(), own))
	case c.GPU != "" && m.isShortestPath(c):
		return min(own, bestOf(m.equallyFar(c)))
	}
	return 0
}

// equallyFar returns the cells of the same NIC with the GPUs that have the same distance.
func (m *matrix) equallyFar(c *Cell) []*Cell {
	return m.where(func(other *Cell) bool { return other.NIC == c.NIC && other.Distance == c.Distance })
}

// isShortestPath reports whether no NIC is nearer to the cell's GPU.
func (m *matrix) isShortestPath(c *Cell) bool {
	return !slices.ContainsFunc(m.cells, func(other *Cell) bool { return other.GPU == c.GPU && other.Distance.Rank() < c.Distance.Rank() })
}

func (m *matrix) isSlow(c *Cell) bool { return c.Gbps > 0 && c.Gbps < slowShare*m.expectedFor(c) }

// dueAgain returns the cells that are slow. After the first round it also returns those that have failed for no clear reason.
func (m *matrix) dueAgain(withFailures bool) []*Cell {
	return slices.DeleteFunc(slices.Clone(m.cells), func(c *Cell) bool {
		if c.failure != nil {
			return !withFailures || c.Peer != "" || c.failure.Cause == finding.NoGPUDirect
		}
		return !m.isSlow(c) && (!c.isHostMemory() || !m.isSlowNIC(c.loop.From))
	})
}

func (m *matrix) judge() {
	m.judgeFailures()
	m.judgeNICs()
	m.judgeGPUs()
	for _, c := range m.where(func(c *Cell) bool { return c.GPU == "" && m.isSlow(c) }) {
		c.IsSlow = true
		if c.Peer != "" { // The switches between two ports may be narrow by design.
			m.find(finding.Slow, finding.Warning, []string{c.NIC, c.Peer}, m.cure("Check the cables and the switch ports of both", "krpingd devices"),
				"%s and %s of %s have %.3g Gb/s with each other, and at least %.3g Gb/s each with itself.", c.NIC, c.Peer, m.name, c.Gbps, m.expectedFor(c))
		} else {
			m.find(finding.Slow, finding.Error, []string{c.column()}, m.cure("Check that the node has all its memory modules", "sudo dmidecode -t memory"),
				"The memory of NUMA %s on %s is slow. %s has %.3g Gb/s with it, and %.3g Gb/s with another node.", c.column(), m.name, c.NIC, c.Gbps, m.expectedFor(c))
		}
	}
}

// judgeFailures gives one finding for each kind of failure.
func (m *matrix) judgeFailures() {
	byCause := make(map[finding.Cause][]*Cell)
	for _, c := range m.cells {
		switch {
		case c.failure == nil:
		case c.failure.IsLimit:
			byCause[finding.NotTested] = append(byCause[finding.NotTested], c)
		case c.failure.Cause == finding.Corruption:
			byCause[finding.Corruption] = append(byCause[finding.Corruption], c)
		case c.Peer != "": // They may be in different rails.
			m.leftOut = append(m.leftOut, finding.LeftOut{Port: c.NIC + " with " + c.Peer, Hosts: m.name, Reason: "they cannot reach each other"})
		case c.GPU != "" && !m.isShortestPath(c) && !c.IsNearest && len(m.hostCells(c.NIC)) > 0:
			m.leftOut = append(m.leftOut, finding.LeftOut{Port: c.NIC + " with GPU " + c.GPU, Hosts: m.name, Reason: "that GPU is far, and out of its reach"})
		case c.GPU != "" && len(m.hostCells(c.NIC)) > 0:
			byCause[finding.NoGPUDirect] = append(byCause[finding.NoGPUDirect], c)
		default:
			byCause[finding.Unexplained] = append(byCause[finding.Unexplained], c)
		}
	}
	for _, cause := range []finding.Cause{finding.Corruption, finding.NoGPUDirect, finding.Unexplained, finding.NotTested} {
		if cells := byCause[cause]; cells != nil {
			m.findFailure(cause, cells)
		}
	}
}

func (m *matrix) findFailure(cause finding.Cause, cells []*Cell) {
	if slices.ContainsFunc(m.found, func(f finding.Finding) bool { return f.Cause == cause && f.IsError() }) {
		return // The settings have shown it already, with the cure.
	}
	var devices []string
	for _, c := range cells {
		if device := cmp.Or(c.GPU, c.NIC); !slices.Contains(devices, device) {
			devices = append(devices, device)
		}
	}
	first, severity, lead := cells[0], finding.Error, "failed"
	cure := m.cure("It shows what the drivers have logged", "sudo dmesg | tail")
	if cause == finding.NotTested {
		severity, lead, cure = finding.Gap, "could not be run", LimitsCure(m.name)
	}
	if cause == finding.NotTested && first.GPU != "" {
		cure = m.cure("Test again when the GPU is idle, or give --no-gpu", listingOf(m.GPUAt(first.GPU)))
	}
	if cause == finding.Corruption && first.GPU != "" {
		cure = m.cure("Look for ECC and PCIe errors. Run no job on that GPU until this test passes", "sudo dmesg | grep -iE 'xid|amdgpu|aer|dmar'")
	}
	m.find(cause, severity, devices, cure, "On %s, %s %s. The parts concerned are %s. The first test is that of %s with %s: %s.",
		m.name, finding.Count(len(cells), "loopback test"), lead, strings.Join(devices, ", "), first.NIC, first.column(), first.Error)
}

// judgeNICs blames the switch above a NIC if the NIC is fast with a GPU below that switch, or if all of its several NICs are slow.
func (m *matrix) judgeNICs() {
	for _, e := range m.ports {
		if !m.isSlowNIC(e) {
			continue
		}
		cells, above, expected := m.hostCells(e.Device), m.NIC(e.Device).Switch(), max(m.expectedOf(e), leastShareOfLimit*e.LimitGbps)
		for _, c := range cells {
			c.IsSlow = true
		}
		siblings := slices.DeleteFunc(slices.Clone(m.ports), func(other host.Endpoint) bool { return m.NIC(other.Device).Switch() != above })
		withGPUs := m.where(func(c *Cell) bool { return c.NIC == e.Device && c.Distance == sysfs.SameSwitch })
		areAllSlow := len(siblings) > 1 && len(siblings) < len(m.ports) && !slices.ContainsFunc(siblings, func(e host.Endpoint) bool { return !m.isSlowNIC(e) })
		// Traffic from another switch to a GPU below this switch crosses the link to the CPU, and so does a sibling's traffic.
		isLinkFast := bestOf(m.where(func(c *Cell) bool {
			isBelow := m.NIC(c.NIC).Switch() == above
			return isBelow && c.isHostMemory() || !isBelow && c.GPU != "" && m.GPUAt(c.GPU).Switch() == above
		})) >= slowShare*expected
		against := fmt.Sprintf("the best NIC of its kind has %.3g Gb/s", m.expectedOf(e))
		if bestOf(cells) >= slowShare*m.expectedOf(e) {
			against = fmt.Sprintf("its port and its PCIe link allow %.3g Gb/s", e.LimitGbps)
		}
		switch {
		case above == "" || isLinkFast:
			m.find(finding.Slow, finding.Error, []string{e.Device}, m.linkCure(e.PCI),
				"The NIC %s of %s is slow. It has %.3g Gb/s with host memory, where %s.", e.Device, m.name, bestOf(cells), against)
		case !areAllSlow && bestOf(withGPUs) < slowShare*expected:
			m.find(finding.Slow, finding.Error, []string{e.Device, above}, m.linkCure(e.PCI),
				"The NIC %s of %s is slow, or the link from its PCIe switch %s to the CPU is slow. The NIC has %.3g Gb/s with host memory, where %s.",
				e.Device, m.name, above, bestOf(cells), against)
		case !slices.ContainsFunc(m.found, func(f finding.Finding) bool { return f.Cause == finding.Slow && slices.Contains(f.Devices, above) }):
			m.find(finding.Slow, finding.Error, []string{above}, m.linkCure(above),
				"The link from the PCIe switch %s of %s to the CPU is slow. %s below it has %.3g Gb/s with host memory, where %s.",
				above, m.name, e.Device, bestOf(cells), against)
		}
	}
}

func (m *matrix) linkCure(address string) finding.Cure {
	return m.cure("Run it under load, and compare LnkSta with LnkCap", "sudo lspci -vv -s %s | grep Lnk", cmp.Or(address, "ADDRESS"))
}

// judgeGPUs blames a GPU if another GPU below its switch is fast, and the switch if the GPU is faster with a NIC that is further away.
// Otherwise it names both, because ACS makes a near NIC as slow as a far NIC.
func (m *matrix) judgeGPUs() {
	slowCellsOf := func(g host.GPU) []*Cell {
		return m.where(func(c *Cell) bool { return c.GPU == g.Address && m.isSlow(c) })
	}
	for _, g := range m.GPUs {
		slow := slowCellsOf(g)
		if len(slow) == 0 {
			m.noteIfFar(g)
			continue
		}
		for _, c := range slow {
			c.IsSlow = true
		}
		first, above := slow[0], g.Switch()
		figures := fmt.Sprintf("%s has %.3g Gb/s with the memory of GPU %s, where it should have %.3g Gb/s. With host memory it has %.3g Gb/s.",
			first.NIC, first.Gbps, g.Address, m.expectedFor(first), bestOf(m.hostCells(first.NIC)))
		siblings := slices.DeleteFunc(slices.Clone(m.GPUs), func(other host.GPU) bool { return other.Switch() != above || !isTestable(&other) })
		areAllSlow := !slices.ContainsFunc(siblings, func(other host.GPU) bool { return len(slowCellsOf(other)) == 0 })
		acsCure := m.cure("A plus after ReqRedir means that ACS sends the traffic round by the CPU", "sudo lspci -vv | grep ACSCtl")
		isCleared := bestOf(slow) < slowShare*bestOf(m.where(func(c *Cell) bool { return c.GPU == g.Address }))
		switch {
		case first.Distance == sysfs.UnknownDistance:
			m.find(finding.SlowGPUDirect, finding.Warning, []string{g.Address}, m.linkCure(g.Address),
				"On %s, %s The PCI tree does not show whether the two are near each other.", m.name, figures)
		case first.Distance != sysfs.SameSwitch || !areAllSlow && !isCleared:
			m.find(finding.SlowGPUDirect, finding.Error, []string{g.Address}, m.linkCure(g.Address), "GPU %s of %s is slow. %s", g.Address, m.name, figures)
		case slices.ContainsFunc(m.found, func(f finding.Finding) bool {
			return f.Cause == finding.SlowGPUDirect && f.IsError() && slices.Contains(f.Devices, above)
		}):
		case isCleared:
			m.find(finding.SlowGPUDirect, finding.Error, []string{above}, acsCure,
				"The PCIe switch %s of %s is slow between its NICs and its GPUs. %s", above, m.name, figures)
		default:
			var gpus []string
			for _, other := range siblings {
				gpus = append(gpus, other.Address)
			}
			acsCure.Note += ". If ACS is off, check the link of each GPU under load"
			m.find(finding.SlowGPUDirect, finding.Error, append(gpus, above), acsCure, "On %s, either the PCIe switch %s is slow, or every GPU below it is slow: %s. %s",
				m.name, above, strings.Join(gpus, ", "), figures)
		}
	}
}

// noteIfFar says so if a GPU has only far NICs, because its figures then have no firm standard.
func (m *matrix) noteIfFar(g host.GPU) {
	cells := m.where(func(c *Cell) bool { return c.GPU == g.Address && m.isShortestPath(c) })
	if len(cells) > 0 && cells[0].Distance.Rank() >= sysfs.SameCPU.Rank() {
		m.leftOut = append(m.leftOut, finding.LeftOut{
			Port: "the full speed of GPU " + g.Address, Hosts: m.name, Reason: "it shares no PCIe switch with a NIC, and was compared only with equally far GPUs",
		})
	}
}
