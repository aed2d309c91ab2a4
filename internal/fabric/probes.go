package fabric

// This file turns a host's snapshot into candidates for testing, and the test of one direction into probes. It does no I/O.

import (
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/krping"
)

// A Description is what a run keeps of a host's snapshot.
type Description struct {
	host.Machine
	Ports []Candidate
	// Findings are those of the host's own checks.
	Findings finding.List
}

// A Candidate is an endpoint that a host offers.
type Candidate struct {
	host.Endpoint
	// IsUnusable says that one of the host's findings rules out any test.
	IsUnusable bool
}

// describe checks a host, and each of its endpoints. With networks, it checks nothing that lies outside them.
func describe(s host.Snapshot, networks []netip.Prefix) Description {
	d := Description{Machine: s.Machine}
	endpoints := s.Endpoints(networks)
	if networks == nil || endpoints == nil { // This also finds the NICs that have no address.
		d.Findings = doctor.CheckHost(s)
	}
	for _, e := range endpoints {
		own := doctor.CheckHost(s.Narrow(e.Addr()))
		d.Findings.Add(own...)
		d.Ports = append(d.Ports, Candidate{Endpoint: e, IsUnusable: own.Verdict() == finding.Failed})
	}
	return d
}

// A Test measures the direction from one endpoint to the server of another.
type Test struct {
	From host.Endpoint
	To   netip.AddrPort
	// IsThorough makes the test run longer, and wait longer for an answer.
	IsThorough bool
}

// Figures are the outcome of a Test. What was not measured is 0.
type Figures struct {
	LatencyUS, Gbps float64
	// Retransmissions counts the signs that packets were lost. Some of them may belong to other traffic.
	Retransmissions uint64
	Error           string
	IsCorrupt       bool
}

// The stages of a Test. Each figure has a probe of its own, so that checking the data lowers neither figure.
const (
	pingStage = iota
	latencyStage
	bandwidthStage
)

// A Test takes about 0.2 seconds, so that all pairs of a thousand hosts take minutes.
const (
	// A ping is several packets on any link.
	pingSize, pingCount, pingTime = 16 << 10, 32, 50 * time.Millisecond
	readSize, readCount, readTime = 8, 200, 30 * time.Millisecond
	writeWarmup, writeTime        = 10 * time.Millisecond, 80 * time.Millisecond
	// A NIC needs a deep queue to reach its rate. A shallow one lets software measure a very slow link in time.
	nicDepth, softwareDepth = 64, 8
	answerTimeout           = time.Second
	// thoroughFactor multiplies the counts, the times and the timeout.
	thoroughFactor = 3
	// timeoutsPerTest is how many timeouts a whole Test may take.
	timeoutsPerTest = 5
)

func (t Test) series() agent.Series {
	factor, depth := 1, softwareDepth
	if t.IsThorough {
		factor = thoroughFactor
	}
	if t.From.Kind == host.NIC {
		depth = nicDepth
	}
	scaled := func(d time.Duration) time.Duration { return d * time.Duration(factor) }
	stages := []probe.Traffic{
		pingStage:      {Kind: krping.Ping, Size: pingSize, Validate: true, Count: factor * pingCount, Duration: scaled(pingTime)},
		latencyStage:   {Kind: krping.ReadLatency, Size: readSize, Count: factor * readCount, Duration: scaled(readTime)},
		bandwidthStage: {Kind: krping.Bandwidth, Size: agent.MaxProbeSize, Depth: depth, Warmup: writeWarmup, Duration: scaled(writeTime)},
	}
	for i := range stages {
		stages[i].Timeout = scaled(answerTimeout)
	}
	return agent.Series{
		Path: probe.Path{Device: t.From.Device, From: t.From.Addr(), To: t.To}, Port: t.From.Port, FollowsRoutes: t.From.FollowsRoutes(),
		Stages: stages, Limit: timeoutsPerTest * scaled(answerTimeout),
	}
}

// figuresOf never takes a stage that has no result for a pass.
func figuresOf(r agent.SeriesResult) Figures {
	f := Figures{Retransmissions: r.SignsOfLoss}
	for stage, name := range []string{pingStage: "validated pings", latencyStage: "latency", bandwidthStage: "bandwidth"} {
		if stage >= len(r.Results) {
			f.Error = name + ": the agent gave no result"
			break
		}
		result := r.Results[stage]
		if !result.Passed() {
			f.Error, f.IsCorrupt = name+": "+result.Failure.Text, result.FailedWith(finding.Corruption)
			break
		}
		if p := result.Packets; p != nil {
			f.Retransmissions += p.Gaps + p.Timeouts
		}
		if stage == latencyStage {
			f.LatencyUS = float64(result.Latency) / float64(time.Microsecond)
		}
		f.Gbps = result.Gbps
	}
	return f
}
