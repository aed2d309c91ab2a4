package doctor

// The findings that a snapshot shows about one device and its ports.

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

func (h *hostCheck) unused(d host.Device, port int) (_ host.UnusedPort, isListed bool) {
	i := slices.IndexFunc(h.scope.Unused, func(u host.UnusedPort) bool { return u.Device == d.Name && u.Port == port })
	if i < 0 {
		return host.UnusedPort{}, false
	}
	return h.scope.Unused[i], true
}

func (h *hostCheck) isInUse(d host.Device, p host.Port) bool {
	isEndpoint := slices.ContainsFunc(h.scope.Endpoints, func(e host.Endpoint) bool { return e.Device == d.Name && e.Port == p.Port })
	_, isUnused := h.unused(d, p.Port)
	return isEndpoint || !isUnused && len(h.AddrsOf(p)) > 0
}

// checkDevice leaves a device or a port that is not in use alone, unless no other port works.
func (h *hostCheck) checkDevice(d host.Device) {
	if _, isUnused := h.unused(d, 1); d.Error != "" && (!isUnused || !h.anyWorks) {
		h.find(finding.NoDriver, h.cureFor(d.Obstacle), "On %s: %s.", h.Name, d.Error)
	}
	isChecked, fastest := false, 0.0
	for i, p := range d.Ports {
		if unused, _ := h.unused(d, p.Port); h.isInUse(d, p) || i == 0 && !h.anyWorks && unused.Reason != host.Standby {
			h.checkPort(d, p)
			h.checkLinkErrors(d, p)
			isChecked, fastest = true, max(fastest, d.DataGbps(p))
		}
	}
	if !isChecked {
		return
	}
	h.checkPCIe(d, fastest)
	if d.FarFrom != "" {
		h.find(finding.FarNUMA, h.cure("It starts a shell on the near CPUs", `taskset -c %s "$SHELL"`, d.FarFrom),
			"%s of %s is attached to CPUs %s, and this process may run on none of them. That adds latency and can cap bandwidth.",
			d.Name, h.Name, d.FarFrom)
	}
}

// UnusedPortFault returns the error for a port that is not in use, for a caller that knows that it should be.
// Its cause is empty if the port is left out on purpose, as a bond's standby is.
func UnusedPortFault(s host.Snapshot, unused host.UnusedPort) finding.Finding {
	h := &hostCheck{Snapshot: s}
	for _, d := range s.Devices {
		i := slices.IndexFunc(d.Ports, func(p host.Port) bool { return p.Port == unused.Port })
		switch {
		case d.Name != unused.Device:
		case d.Error != "":
			h.find(finding.NoDriver, h.cureFor(d.Obstacle), "On %s: %s.", h.Name, d.Error)
		case i >= 0 && (unused.Reason == host.Unplugged || unused.Reason == host.LacksAddress):
			h.checkPort(d, d.Ports[i])
		}
	}
	if len(h.found) == 0 {
		return finding.Finding{}
	}
	return h.found[0]
}

func nameOfPort(device string, port int, hostName string) string {
	return fmt.Sprintf("Port %d of %s on %s", port, device, hostName)
}

func (h *hostCheck) checkPort(d host.Device, p host.Port) {
	name, link, number := nameOfPort(d.Name, p.Port, h.Name), cmp.Or(p.Interface, "INTERFACE"), strconv.Itoa(p.Port)
	switch {
	case p.State == "down" && d.Transport == verbs.InfiniBand:
		h.find(finding.PortDown, h.cure("Check the cable and the switch port", "ibstat %s %s", d.Name, number), "%s is down.", name)
	case p.State == "down" && h.Interface(link).IsDisabled:
		h.find(finding.PortDown, h.cure("", "sudo ip link set dev %s up", link), "%s is down, because %s has been set down.", name, link)
	case p.State == "down":
		h.find(finding.PortDown, h.cure("Check the cable and the switch port", "ip link show dev %[1]s; ethtool %[1]s", link),
			"%s is down.", name)
	case !p.IsActive():
		// A second subnet manager can take the fabric over, so the cure must not start one.
		cure := h.cure("It shows whether the fabric has a subnet manager. If it has, read the log of that manager", "sudo sminfo -C %s -P %s",
			d.Name, number)
		h.find(finding.PortDown, cure, "%s has a link, but stays in the state %s: no subnet manager has set it up.", name, p.State)
	case len(h.AddrsOf(p)) == 0 && d.Transport != verbs.InfiniBand:
		h.find(finding.NoAddress, h.cure("Give an address of the fabric", "sudo ip addr add ADDRESS/BITS dev %s", link),
			"%s is active, but has no IP address, by which connections are made.", name)
	case d.Transport == verbs.RoCE && len(p.GIDs) > 0:
		h.checkGIDs(d, p, name)
	}
}

func linkErrorsCure(hostName string, transport verbs.Transport, device string, port int, link string) finding.Cure {
	const advice = "If the counts go on rising, reseat or replace the cable or the optics"
	if transport == verbs.InfiniBand || link == "" {
		return finding.NewCure(hostName, advice, "grep -r . /sys/class/infiniband/%s/ports/%s/counters", device, strconv.Itoa(port))
	}
	return finding.NewCure(hostName, advice, "ip -s -s link show dev %[1]s; ethtool -S %[1]s | grep -iE 'err|crc|down'", link)
}

func (h *hostCheck) checkLinkErrors(d host.Device, p host.Port) {
	name, cure := nameOfPort(d.Name, p.Port, h.Name), linkErrorsCure(h.Name, d.Transport, d.Name, p.Port, p.Link)
	if counts := p.LinkErrors.SinceBoot(); len(counts) > 0 {
		h.find(finding.LinkErrors, cure, "%s has counted errors of the physical link since its driver was loaded: %v.", name, counts)
	}
	if full := p.LinkErrors.Saturated(); len(full) > 0 && d.Transport == verbs.InfiniBand {
		cure := h.cure("It resets the counters of the port. Then test again", "sudo perfquery -R -C %s -P %s", d.Name, strconv.Itoa(p.Port))
		h.find(finding.NotTested, cure, "%s has counters that have stopped at their limit, so new errors cannot be seen: %v.", name, full)
	}
}

// RisenLinkErrors returns the error for a port whose physical link has had errors during a test.
func RisenLinkErrors(hostName string, e host.Endpoint, risen host.LinkErrors) finding.Finding {
	text := fmt.Sprintf("%s has counted errors of the physical link during the test: %v.", nameOfPort(e.Device, e.Port, hostName), risen)
	cure := linkErrorsCure(hostName, e.Transport, e.Device, e.Port, e.Interface)
	return finding.New(finding.LinkErrors, []string{hostName}, cure, text).As(finding.Error)
}

func (h *hostCheck) checkGIDs(d host.Device, p host.Port, name string) {
	for _, addr := range h.AddrsOf(p) {
		var types []string
		for _, gid := range p.GIDs {
			if gid.IsOf(addr) {
				types = append(types, cmp.Or(gid.Type, host.RoCEv2)) // A driver that does not tell the type is taken for v2.
			}
		}
		if !slices.Contains(types, host.RoCEv2) {
			// Setting the interface down and up would fill the table anew, but it would also delete the interface's routes.
			cure := h.cure("It shows the GID table, which may be full. RoCE v2 may also be off in the firmware",
				"grep -rs . /sys/class/infiniband/%s/ports/%s/gid_attrs", d.Name, strconv.Itoa(p.Port))
			h.find(finding.GIDMismatch, cure, "%s has no RoCE v2 GID for its address %v, and so cannot reach a v2 peer. Its GIDs for it: %s.",
				name, addr, cmp.Or(strings.Join(types, ", "), "none"))
		}
	}
}

// checkPCIe compares the device's slot with portGbps, which is 0 if the rate is not known. A card in a slot of an older
// generation gets no finding if the slot can carry the port's rate.
func (h *hostCheck) checkPCIe(d host.Device, portGbps float64) {
	own, narrowest := d.PCIe, d.Narrowest()
	hasLostLanes := own.Width < own.MaxWidth
	isBelowMax, isTooSlow := hasLostLanes || own.Speed < own.MaxSpeed, narrowest.Gbps() < portGbps
	if own.Gbps() == 0 || !hasLostLanes && !isTooSlow || !isBelowMax && narrowest == own {
		return
	}
	which, severity, need := "The PCIe link of", finding.Warning, ""
	if narrowest != own {
		which = "The PCIe bridge " + narrowest.Address + " above"
	}
	if isTooSlow {
		need = fmt.Sprintf(" Its port runs at %g Gb/s.", portGbps)
	}
	if isTooSlow && (narrowest.Width < narrowest.MaxWidth || narrowest.Speed < narrowest.MaxSpeed) {
		severity = finding.Error
	}
	cure := h.cure("Reseat the card, or move it to a faster slot", "sudo lspci -vv -s %s | grep Lnk", cmp.Or(narrowest.Address, "ADDRESS"))
	text := fmt.Sprintf("%s %s on %s runs at %g GT/s x%d, which carries %.0f Gb/s at most. The NIC can do %g GT/s x%d.%s",
		which, d.Name, h.Name, narrowest.Speed, narrowest.Width, narrowest.Gbps(), own.MaxSpeed, own.MaxWidth, need)
	h.found.Add(finding.New(finding.PCIeDegraded, []string{h.Name}, cure, text).As(severity))
}
