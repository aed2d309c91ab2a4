package report

import (
	"bufio"
	"cmp"
	_ "embed"
	"encoding/base64"
	"encoding/binary"
	"html/template"
	"io"
	"math"
	"net/netip"

	"github.com/krpingd/krpingd/internal/base/stats"
)

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.css
	pageCSS string
	//go:embed rail.js
	railJS string
	//go:embed maps.js
	mapsJS string
	//go:embed search.js
	searchJS string
	//go:embed page.js
	pageJS string
)

// railData is what rail.js reads.
type railData struct {
	Name      string         `json:"name"`
	Endpoints []endpointData `json:"endpoints"`
	// Directions is base64 of five little-endian 16-bit words for each: from, to, latency, bandwidth, and the place of its outcome.
	Directions string        `json:"directions"`
	Outcomes   []pairOutcome `json:"outcomes"`
	// Latency and Gbps are the medians.
	Latency float64 `json:"latency"`
	Gbps    float64 `json:"gbps"`
}

type endpointData struct {
	Name     string     `json:"name"`
	Host     string     `json:"host"`
	Addr     netip.Addr `json:"addr"`
	Leaf     string     `json:"leaf,omitempty"`
	State    State      `json:"state"`
	Hardware string     `json:"hardware"`
	Latency  float64    `json:"latency,omitempty"`
	Gbps     float64    `json:"gbps,omitempty"`
}

// hostData is what search.js reads. Findings has the indexes of the findings that name the host.
type hostData struct {
	Name     string `json:"name"`
	State    State  `json:"state"`
	Findings []int  `json:"findings,omitempty"`
}

type pairOutcome struct {
	State State  `json:"state"`
	Error string `json:"error"`
}

// packFigure holds three digits and their power of ten. 0 is for what was not measured.
func packFigure(value float64) uint16 {
	const bias = 12
	if value <= 0 {
		return 0
	}
	power := min(max(int(math.Floor(math.Log10(value)))-2, -bias), bias)
	return uint16((power+bias)<<10 | min(int(math.Round(value/math.Pow10(power))), 1023))
}

func (r *rail) data(hardware func(Endpoint) string) railData {
	const maxOutcomes = 4096 // Past this many different errors, a failure goes without its text.
	d := railData{Name: r.Name, Outcomes: []pairOutcome{}, Latency: r.Latency.Median, Gbps: r.Gbps.Median}
	for _, e := range r.Endpoints {
		d.Endpoints = append(d.Endpoints, endpointData{e.Name, e.Host, e.Addr, e.Leaf, e.State, hardware(e), e.LatencyUS, e.Gbps})
	}
	places, packed := make(map[pairOutcome]uint16), make([]byte, 0, 10*len(r.cells))
	for _, c := range r.cells {
		o := pairOutcome{c.State, c.Error}
		if _, isKnown := places[o]; !isKnown && len(places) >= maxOutcomes {
			o.Error = ""
		}
		if _, isKnown := places[o]; !isKnown {
			places[o], d.Outcomes = uint16(len(d.Outcomes)), append(d.Outcomes, o)
		}
		for _, word := range [...]uint16{uint16(c.from), uint16(c.to), packFigure(c.LatencyUS), packFigure(c.Gbps), places[o]} {
			packed = binary.LittleEndian.AppendUint16(packed, word)
		}
	}
	d.Directions = base64.StdEncoding.EncodeToString(packed)
	return d
}

func (r *Report) hostData() []hostData {
	findings := make(map[string][]int)
	for i, f := range r.Findings {
		for _, name := range f.Hosts {
			findings[name] = append(findings[name], i)
		}
	}
	all := make([]hostData, len(r.Hosts))
	for i, h := range r.Hosts {
		all[i] = hostData{h.Name, h.State, findings[h.Name]}
	}
	return all
}

// WriteHTML writes one page that loads nothing else.
func (r *Report) WriteHTML(to io.Writer) error {
	kernels := make(map[string]string)
	for _, h := range r.Hosts {
		kernels[h.Name] = h.Kernel
	}
	hardware := func(e Endpoint) string { return hardwareOf(e, kernels[e.Host]) }
	page, err := template.New("page").Funcs(template.FuncMap{
		"figure": figure, "subject": Subject, "drawing": r.drawingOf, "charts": r.chartsOf, "hardware": hardware,
		"percent": func(share float64) string { return figure(stats.Round(100*share)) + "%" },
		"data":    func(rail *rail) railData { return rail.data(hardware) },
		"loads": func(rail *rail) []Load {
			loads, _ := r.loadsOf(rail.Name, len(r.Loads))
			return loads
		},
	}).Parse(pageHTML)
	if err != nil {
		return err
	}
	w := bufio.NewWriter(to)
	err = page.Execute(w, struct {
		*Report
		Rails    []*rail
		HostData []hostData
		Style    template.CSS
		Script   template.JS
	}{r, r.rails(), r.hostData(), template.CSS(pageCSS), template.JS(`"use strict";` + railJS + mapsJS + searchJS + pageJS)})
	return cmp.Or(err, w.Flush())
}
