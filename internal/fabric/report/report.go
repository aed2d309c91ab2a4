// Package report is the outcome of a fabric test, and its forms: JSON, text for a terminal, HTML and JUnit.
package report

import (
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/internal/finding"
)

// Format is that of the JSON. Users keep reports, so Read takes every earlier format.
const Format = 1

// A Report is one run.
type Report struct {
	Format   int             `json:"format"`
	Verdict  finding.Verdict `json:"verdict"`
	Findings finding.List    `json:"findings"`
	// Mended has the findings of an earlier report that were tested again, and are gone. It is nil if there was no earlier report.
	Mended finding.List `json:"mended,omitzero"`
	// Checks has remarks for people.
	Checks  []string  `json:"checks,omitempty"`
	Version string    `json:"version"`
	Started time.Time `json:"started"`
	Seconds float64   `json:"seconds"`
	IsQuick bool      `json:"quick"`
	Bounds  Bounds    `json:"bounds,omitzero"`
	// Command, Settings and Coverage are not in the reports of release 0.1.
	Command   string            `json:"command,omitempty"`
	Settings  *Settings         `json:"settings,omitempty"`
	Coverage  *finding.Coverage `json:"coverage,omitempty"`
	Hosts     []Host            `json:"hosts"`
	Endpoints []Endpoint        `json:"endpoints"`
	// Networks has the switches of each rail that is known to have several leaves.
	Networks []Network `json:"networks,omitempty"`
	Loads    []Load    `json:"loads,omitempty"`
	History  []History `json:"history,omitempty"`
	// Baseline is set if a run that did not pass has replaced the file of its baseline. It is still the baseline of the next run.
	Baseline *Report `json:"baseline,omitempty"`
	Pairs    []Pair  `json:"pairs,omitzero"`
}

// Settings are the flags that decide what a run tests. A retest repeats them.
type Settings struct {
	Device   string         `json:"device,omitempty"`
	Networks []netip.Prefix `json:"networks,omitempty"`
	TOS      []int          `json:"tos,omitempty"`
	SL       []int          `json:"sl,omitempty"`
	Loads    []Pattern      `json:"loads,omitempty"`
	// Seconds is the value of --duration.
	Seconds     float64 `json:"duration_seconds,omitempty"`
	HasBaseline bool    `json:"baseline,omitempty"`
	LoadsGPUs   bool    `json:"gpu,omitempty"`
	SkipsGPUs   bool    `json:"no_gpu,omitempty"`
}

// Bounds are the user's. One that was not given is 0.
type Bounds struct {
	MinGbps float64 `json:"min_gbps,omitempty"`
	// MinShare is a bound on bandwidth, as a share of the rate of the slower port of each pair.
	MinShare     float64 `json:"min_share,omitempty"`
	MaxLatencyUS float64 `json:"max_latency_us,omitempty"`
}

// State is how a host, an endpoint or one direction of a pair has fared.
type State string

// The states. Only a pair is Slow, or Unconfirmed: slow while others ran, and not tested alone.
const (
	Passed      State = "passed"
	Failed      State = "failed"
	Slow        State = "slow"
	Unconfirmed State = "unconfirmed"
	Skipped     State = "skipped"
)

// A Host is one of the user's list. It has no Version if no agent ran there.
type Host struct {
	Name    string `json:"name"`
	State   State  `json:"state"`
	Version string `json:"version,omitempty"`
	Kernel  string `json:"kernel,omitempty"`
	// GPUs counts the GPUs that were tested, whether they passed or not.
	GPUs int `json:"gpus,omitempty"`
}

// An Endpoint is one port of one host. Its figures are the medians of its pairs.
type Endpoint struct {
	Name      string     `json:"name"`
	Host      string     `json:"host"`
	Rail      string     `json:"rail"`
	Leaf      string     `json:"leaf,omitempty"`
	State     State      `json:"state"`
	Addr      netip.Addr `json:"addr"`
	Interface string     `json:"interface"`
	MTU       int        `json:"mtu,omitempty"`
	RateGbps  float64    `json:"rate_gbps,omitempty"`
	Device    string     `json:"device,omitempty"`
	Port      int        `json:"port,omitempty"`
	LID       int        `json:"lid,omitempty"`
	Transport string     `json:"transport,omitempty"`
	Firmware  string     `json:"firmware,omitempty"`
	GUID      string     `json:"guid,omitempty"`
	PCI       string     `json:"pci,omitempty"`
	LatencyUS float64    `json:"latency_us,omitempty"`
	Gbps      float64    `json:"gbps,omitempty"`
	// GPU is the address of the NIC's nearest GPU. The two figures are the NIC's loopback rates with that GPU and with host memory.
	GPU      string  `json:"gpu,omitempty"`
	GPUGbps  float64 `json:"gpu_gbps,omitempty"`
	HostGbps float64 `json:"host_gbps,omitempty"`
}

// A Network is the switches of one rail. Each of its Cables has the indexes of two switches.
type Network struct {
	Rail     string   `json:"rail"`
	Switches []Switch `json:"switches"`
	Cables   [][2]int `json:"cables,omitempty"`
}

// A Switch has Tier 0 if it is a leaf.
type Switch struct {
	Name string `json:"name"`
	Tier int    `json:"tier"`
}

// A Pair is one direction between two endpoints.
type Pair struct {
	From       string  `json:"from"`
	To         string  `json:"to"`
	State      State   `json:"state"`
	LatencyUS  float64 `json:"latency_us,omitempty"`
	Gbps       float64 `json:"gbps,omitempty"`
	Error      string  `json:"error,omitempty"`
	IsRetested bool    `json:"retested,omitempty"`
	// Packets is how many full-size packets the last count of loss has sent, and Lost is how many of those did not arrive.
	Packets uint32 `json:"packets,omitempty"`
	Lost    uint32 `json:"lost,omitempty"`
}

// SetFindings puts the errors first. It sets the verdict, and the states of the hosts and endpoints that are at fault.
func (r *Report) SetFindings(findings finding.List) {
	r.Verdict, r.Findings = findings.Verdict(), findings.ForReport()
	badHosts, badEndpoints, hasGap := make(map[string]bool), make(map[string]bool), make(map[string]bool)
	for _, f := range r.Findings {
		if !f.IsError() {
			for _, name := range f.Hosts {
				hasGap[name] = hasGap[name] || f.Severity == finding.Gap
			}
			continue
		}
		for _, name := range f.Hosts {
			badHosts[name] = true
		}
		for _, name := range f.Endpoints {
			badEndpoints[name] = true
		}
	}
	isTested := make(map[string]bool)
	for i := range r.Endpoints {
		e := &r.Endpoints[i]
		isTested[e.Host] = isTested[e.Host] || e.State == Passed
		if badEndpoints[e.Name] {
			e.State = Failed
		}
	}
	for i := range r.Hosts {
		h := &r.Hosts[i]
		switch {
		case badHosts[h.Name]:
			h.State = Failed
		case isTested[h.Name] && !hasGap[h.Name]:
			h.State = Passed
		default:
			h.State = Skipped
		}
	}
}
