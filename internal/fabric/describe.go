package fabric

// This file turns a host's snapshot into candidates for testing. It does no I/O.

import (
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

// A Description is what a run keeps of a host's snapshot.
type Description struct {
	host.Machine
	Ports  []Candidate
	Unused []UnusedPort
	// Driverless has the NICs that lack an RDMA device.
	Driverless []devices.NIC
	// LacksNamedDevice says that the user has named a device that the host does not have.
	LacksNamedDevice bool
	// Classes has the traffic classes that the host is set up to use.
	Classes []host.Class
	// Findings are those of the host's own checks.
	Findings finding.List
}

// A Candidate is an endpoint that a host offers.
type Candidate struct {
	host.Endpoint
	// IsUnusable says that a finding rules out any test.
	IsUnusable bool
	LinkErrors host.LinkErrors
}

// An UnusedPort is out of scope, unless the other hosts show that it should be in use. Fault is then its finding, if it has a cause.
type UnusedPort struct {
	host.UnusedPort
	Fault finding.Finding
}

// describe checks a host, and each of its endpoints. With networks, it checks nothing that lies outside them.
func describe(s host.Snapshot, networks []netip.Prefix) Description {
	d, scope := Description{Machine: s.Machine, Classes: s.Classes, Driverless: s.Driverless}, s.Scope(networks)
	d.LacksNamedDevice = s.Named != "" && len(s.Devices) == 0 && s.SoftwareTransport == ""
	if networks == nil || scope.Endpoints == nil { // This also finds the NICs that have no address.
		d.Findings = doctor.CheckHost(s)
	}
	for _, e := range scope.Endpoints {
		narrow := s.Narrow(e.Addr())
		own := doctor.CheckHost(narrow)
		d.Findings.Add(own...)
		c := Candidate{Endpoint: e, IsUnusable: doctor.RulesOutTests(own)}
		if len(narrow.Devices) == 1 && len(narrow.Devices[0].Ports) == 1 {
			c.LinkErrors = narrow.Devices[0].Ports[0].LinkErrors
		}
		d.Ports = append(d.Ports, c)
	}
	for _, p := range scope.Unused {
		d.Unused = append(d.Unused, UnusedPort{p, doctor.UnusedPortFault(s, p)})
	}
	return d
}

func (d *Description) hasError(causes ...finding.Cause) bool {
	return slices.ContainsFunc(d.Findings, func(f finding.Finding) bool { return f.IsError() && slices.Contains(causes, f.Cause) })
}
