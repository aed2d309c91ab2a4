package fabric

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// An endpoint is one port of one host.
type endpoint struct {
	Candidate
	// id is its place in model.endpoints.
	id   int
	host *node
	rail *rail
	// server is zero until the endpoint's server listens.
	server probe.Contact
	// origin is the endpoint of which this is a copy, if it belongs to a fork of the model.
	origin *endpoint
	// leaf is the name of its switch. It is empty unless the rail is known to have several.
	leaf   string
	sample sample
	// lastPass is a tick of model.clock. suspicion is higher the more of its pairs are not clean.
	lastPass                    int64
	failuresInARow, suspicion   int
	hasLostPackets, isOnBadLink bool
	// group is nil while the endpoint works with most of its rail.
	group *faultyGroup
}

// A faultyGroup is endpoints that work with each other, and not with the rest. They are at fault, or are behind a faulty link.
type faultyGroup struct {
	size int
	// isBlamed says that their pairs have failed, so they have had few tests.
	isBlamed bool
}

// kernelTransport is empty for a software device.
func (e *endpoint) kernelTransport() verbs.Transport {
	if e.Kind == host.Software {
		return ""
	}
	return e.Transport
}

func (e *endpoint) String() string {
	if e.ByLID {
		return fmt.Sprintf("%s (%s, LID %d)", e.host.name, e.PortName(), e.LID)
	}
	return fmt.Sprintf("%s (%v on %s)", e.host.name, e.Addr(), e.Interface)
}

// place is a short name for the endpoint in the text of a finding.
func (e *endpoint) place() string {
	if e.ByLID {
		return fmt.Sprint("LID ", e.LID)
	}
	return e.Addr().String()
}

func (e *endpoint) isServing() bool { return e.server.Addr.IsValid() }

func (e *endpoint) isUp() bool { return e.isServing() && e.host.lost == nil && !e.IsUnusable }

// railName is the name of the endpoint's rail, if that rail goes by the names of its ports.
func (e *endpoint) railName() string {
	if e.Addr().Is6() && !e.ByLID {
		return e.PortName() + ", IPv6"
	}
	return e.PortName()
}

// A rail is endpoints that should all reach each other.
type rail struct {
	name string
	// network is invalid for a rail that goes by the names of its ports.
	network   netip.Prefix
	endpoints []*endpoint
	hosts     map[*node]bool
	portNames map[string]int
	// isLeftOut is set for one that is no part of the fabric. isCable says that only two hosts are meant to be in it.
	isLeftOut, isCable bool
	// class is the traffic class of its tests, and otherClasses has those that are tested afterwards.
	class        host.PlannedClass
	otherClasses []host.PlannedClass

	results   []*result
	incidents []incident
	// links has the bad links that have no finding yet, because a later one may show that an endpoint is at fault.
	links []link
	// latestPass is when the latest test began that has passed.
	latestPass atomic.Int64
	usual      usual
	// provenGbps, unless 0, is a bandwidth that one pair has shown again and again, and that most pairs fall far short of.
	provenGbps float64

	// surveys counts the surveys of its switches, and surveyedEnds is how many endpoints it had at the latest.
	surveys, surveyedEnds int
	covered               switchCoverage
	// neighbours has pairs within leaves, which a quick run might otherwise lack. They give each host of a leaf that is set apart a partner.
	neighbours []pair
	// drawing is nil unless the rail is known to have several leaves.
	drawing *report.Network
	// chart is kept only for the loads, and load is nil until they begin.
	chart *chart
	load  *loadedRail
}

func (r *rail) isTestable() bool { return len(r.hosts) > 1 && !r.isLeftOut }

func (r *model) testableRails() []*rail {
	return slices.DeleteFunc(slices.Clone(r.rails), func(rail *rail) bool { return !rail.isTestable() })
}

// transport is that of its kernel devices, if it has any.
func (r *rail) transport() verbs.Transport {
	transport, _ := commonest(r.endpoints, (*endpoint).kernelTransport)
	return transport
}

func (r *rail) add(e *endpoint) {
	e.rail, r.endpoints, r.hosts[e.host] = r, append(r.endpoints, e), true
	r.portNames[e.railName()]++
}

func (r *model) newRail(name string, network netip.Prefix) *rail {
	added := &rail{name: name, network: network, hosts: make(map[*node]bool), portNames: make(map[string]int)}
	r.rails = append(r.rails, added)
	return added
}

// hostNames has each once, in the user's order.
func hostNames(endpoints []*endpoint) (names []string) {
	for _, e := range slices.SortedFunc(slices.Values(endpoints), func(a, b *endpoint) int { return a.host.index - b.host.index }) {
		names = append(names, e.host.name)
	}
	return slices.Compact(names)
}

// commonest returns the value that most have, and how many. It passes over zero, and of two takes the larger.
func commonest[T any, V cmp.Ordered](all []T, valueOf func(T) V) (value V, count int) {
	var zero V
	counts := make(map[V]int)
	for _, one := range all {
		v := valueOf(one)
		counts[v]++
		if v != zero && (counts[v] > count || counts[v] == count && v > value) {
			value, count = v, counts[v]
		}
	}
	return value, count
}

// portGUID is the GUID that the tools of a subnet show for an InfiniBand port. Any other port has only that of its device.
func (e *endpoint) portGUID() string {
	if id := portGUIDs([]*endpoint{e})[0]; e.Transport == verbs.InfiniBand && id != 0 {
		return host.FormatGUID(id)
	}
	return e.GUID
}
