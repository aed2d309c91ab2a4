package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
)

// A diagnosis turns results into a report. It does no I/O.
type diagnosis struct {
	*results
	found  finding.List
	checks []string
}

// diagnose takes the results of a check that has ended at any step.
func (r *results) diagnose() *Report {
	d := &diagnosis{results: r}
	d.summarize()
	d.checkRoutes()
	d.checkInterfaces()
	d.checkHosts()
	d.compareEnds()
	d.checkContact()
	d.checkCorruption()
	d.checkBlocked()
	d.checkLoss()
	d.checkPaths()
	d.addPaths()
	d.checkSizes()
	d.checkRisenErrors()
	d.checkTheRest()
	d.markClass()
	return newReport(d.found, d.checks, d.coverage())
}

func (d *diagnosis) note(format string, args ...any) {
	d.checks = append(d.checks, fmt.Sprintf(format, args...))
}

// far is the name of the other host, or its address if the name is not known.
func (d *diagnosis) far() string {
	if d.there == nil {
		return d.target.Addr.String()
	}
	return d.there.Host.Name
}

// describeBoth names one direction, or both.
func (d *diagnosis) describeBoth(which [2]bool) string {
	switch {
	case which[out] && which[back]:
		return "in either direction"
	case which[out]:
		return d.describe(out)
	}
	return d.describe(back)
}

// ofLink returns a finding that is about both ends, or about what lies between them.
func (d *diagnosis) ofLink(cause finding.Cause, cure finding.Cure, format string, args ...any) finding.Finding {
	return finding.New(cause, []string{d.here.Host.Name, d.far()}, cure, fmt.Sprintf(format, args...))
}

func (d *diagnosis) blameLink(cause finding.Cause, cure finding.Cure, format string, args ...any) {
	d.found.Add(d.ofLink(cause, cure, format, args...))
}

func (d *diagnosis) blameHost(name string, cause finding.Cause, cure finding.Cure, format string, args ...any) {
	d.found.Add(finding.New(cause, []string{name}, cure, fmt.Sprintf(format, args...)))
}

func (d *diagnosis) checkHosts() {
	for _, end := range d.ends() {
		snapshot := end.Host
		if d.found.Has(finding.WrongInterface) { // A shared subnet has the same cure.
			snapshot.Subnets = nil
		}
		own := CheckHost(snapshot)
		d.found.Add(own...)
		if end.Device == "" && end.Addr.IsValid() && own.Verdict() != finding.Failed {
			name := snapshot.Name
			d.blameHost(name, finding.NoAddress, finding.NewCure(name, "Test one of the addresses that it lists", "krpingd devices"),
				"On %s, no RDMA device has the address %v.", name, end.Addr)
		}
	}
}

func (d *diagnosis) compareEnds() {
	if d.there == nil {
		return
	}
	here, there := d.here, *d.there
	if here.Device != "" && there.Device != "" && here.Transport != there.Transport {
		d.blameLink(finding.GIDMismatch,
			finding.NewCure(finding.BothHosts, "Then give each --device with one of the same transport", "krpingd devices"),
			"%s of %s is %s, and %s of %s is %s. They cannot connect.",
			here.Device, here.Host.Name, here.Transport, there.Device, there.Host.Name, there.Transport)
	}
	near, far := d.routes[out], d.routes[back]
	smaller, smallerHost := near, here.Host.Name
	if far.MTU < near.MTU || far.MTU == near.MTU && far.PathMTU < near.PathMTU {
		smaller, smallerHost = far, there.Host.Name
	}
	switch {
	case near.MTU == 0 || far.MTU == 0 || near.Detour+far.Detour != "": // A detour has the MTU of another interface.
	case near.MTU != far.MTU:
		cure := finding.NewCure(smallerHost, "Check first that the switches carry that MTU",
			"sudo ip link set dev %s mtu %s", smaller.Interface, strconv.Itoa(max(near.MTU, far.MTU)))
		d.blameLink(finding.MTUMismatch, cure,
			"%s of %s has an MTU of %d, and %s of %s has %d. A connection fails if its program chooses the larger MTU.",
			near.Interface, here.Host.Name, near.MTU, far.Interface, there.Host.Name, far.MTU)
	case near.RDMAMTU != far.RDMAMTU && near.RDMAMTU > 0 && far.RDMAMTU > 0 && near.PathMTU == far.PathMTU:
		d.blameLink(finding.MTUMismatch, finding.NewCure(finding.BothHosts, "", "krpingd devices"),
			"%s of %s has a path MTU of %d, and %s of %s has %d. A connection must use the smaller.",
			here.Device, here.Host.Name, near.RDMAMTU, there.Device, there.Host.Name, far.RDMAMTU)
	case smaller.PathMTU < min(smaller.MTU, probe.LargestPacket):
		cure := finding.NewCure(d.here.Host.Name, "It shows the hop that lowers the MTU", "tracepath -n %s", d.target.Addr.String())
		d.blameLink(finding.MTUMismatch, cure,
			"Both interfaces have an MTU of %d, but a route or a router on the path allows only %d.", smaller.MTU, smaller.PathMTU)
	}
}

// KernelLogCure is the cure for a failure of a link that nothing explains.
func KernelLogCure() finding.Cure {
	return finding.NewCure(finding.BothHosts, "It shows what the kernel saw", "sudo dmesg | tail")
}

// checkTheRest reports whatever went wrong and has no finding yet.
func (d *diagnosis) checkTheRest() {
	switch {
	case d.found.Verdict() == finding.Failed:
		if d.failure != nil && !errors.Is(d.failure, rpc.ErrCorrupted) {
			d.note("not all was tried: %v", d.failure)
		}
	case errors.Is(d.failure, unix.EADDRINUSE):
		cure := finding.NewCure(finding.BothHosts, "It shows who has the port. End that program for the check", "sudo ss -ulnp sport = :4791")
		d.blameLink(finding.NotTested, cure, "The check could not be finished: %v.", d.failure)
	case errors.Is(d.failure, errOutOfTime) || errors.Is(d.failure, unix.ENXIO) || d.failure != nil && probe.IsLimit(d.failure):
		d.blameLink(finding.NotTested, LimitsCure(finding.BothHosts), "The check could not be finished: %v.", d.failure)
	case d.failure != nil:
		d.blameLink(finding.Unexplained, KernelLogCure(), "The check could not be finished: %v.", d.failure)
	default:
		d.checkFailedPings()
		d.checkSample()
	}
}

// LimitsCure is the cure for a test that a host had no room for.
func LimitsCure(where string) finding.Cure {
	return finding.NewCure(where, "It shows the limits of locked memory and of open files. Then run the check again", "ulimit -l; ulimit -n")
}

// checkSample keeps a link from passing if it was too slow for enough packets to show a loss.
func (d *diagnosis) checkSample() {
	tests := d.lossTests()
	if i := slices.IndexFunc(tests, func(t namedTest) bool { return t.rounds != nil }); i >= 0 && tests[i].isCutShort() {
		d.blameLink(finding.NotTested, countersCure(d.here.Endpoint, "The link is very slow, or very long"),
			"There was time for only %d packets in each direction, and %d are needed to show a loss of one in a thousand.",
			tests[i].rounds[0][out].Sent, enoughPackets)
	}
}

// checkRisenErrors compares the counters of each physical link with those in its host's snapshot.
func (d *diagnosis) checkRisenErrors() {
	for dir, end := range d.ends() {
		if end.Port == 0 || len(end.Host.Devices) == 0 || len(end.Host.Devices[0].Ports) == 0 {
			continue
		}
		if risen := d.linkErrors[dir].Since(end.Host.Devices[0].Ports[0].LinkErrors); len(risen) > 0 {
			d.found.Add(RisenLinkErrors(end.Host.Name, end.Endpoint, risen))
		}
	}
}

func (d *diagnosis) checkFailedPings() {
	failed := func(p pingResult) bool { return !p.Passed() }
	for _, round := range []pingRound{d.lastFlows(), d.sizes[min(len(d.sizes), 1):]} { // A first try may have met a busy moment.
		i := slices.IndexFunc(round, failed)
		switch {
		case i < 0:
		case d.isPlain && round.count(pingResult.isRefused) == len(round):
			cure := finding.NewCure(d.far(), "A krping server with persist, or rping -P, also works", "krpingd doctor --listen")
			d.blameHost(d.far(), finding.NoListener, cure,
				"The server on port %d of %s took one client and left. The check needs one that stays.", d.serverPort, d.far())
			return
		case d.isPlain && round[i].size > smallPing && round.count(pingResult.isSilent) == 0:
			cure := finding.NewCure(d.far(), fmt.Sprintf("A plain rping server needs -S %d", largePing), "krpingd doctor --listen")
			d.blameLink(finding.NotTested, cure, "Large packets were not tried, because the server takes no ping of %d bytes: %v.",
				largePing, round[i].Failure)
		case round.count(pingResult.isLimited) == round.count(failed):
			d.blameLink(finding.NotTested, LimitsCure(finding.BothHosts), "%d of %d connections could not be tried: %v.",
				round.count(failed), len(round), round[i].Failure)
			return
		default:
			d.blameLink(finding.Unexplained, KernelLogCure(), "%d of %d connections failed. The first, with pings of %d bytes: %v.",
				round.count(failed), len(round), round[i].size, round[i].Failure)
			return
		}
	}
}
