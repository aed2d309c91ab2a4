package report

// This file has the tables and the charts of the page.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

func stateRank(s State) int {
	return slices.Index([]State{Failed, Slow, Unconfirmed, Skipped, Passed}, s)
}

// Listed has all endpoints, with those at fault first, and then the slowest. A browser prints many short tables far sooner than a long one.
func (r *rail) Listed() [][]Endpoint {
	const rowsInTable = 256
	sorted := slices.SortedStableFunc(slices.Values(r.Endpoints), func(a, b Endpoint) int {
		return cmp.Or(stateRank(a.State)-stateRank(b.State), cmp.Compare(a.Gbps, b.Gbps))
	})
	return slices.Collect(slices.Chunk(sorted, rowsInTable))
}

// troubles is the directions of a rail that have failed or were slow.
type troubles struct {
	Count int
	Shown []*Pair
}

// Troubles returns nil if there are none.
func (r *rail) Troubles() *troubles {
	const mostShown = 2048
	var all []*Pair
	for _, c := range r.cells {
		if stateRank(c.State) < stateRank(Skipped) {
			all = append(all, c.Pair)
		}
	}
	if all == nil {
		return nil
	}
	slices.SortStableFunc(all, func(a, b *Pair) int { return stateRank(a.State) - stateRank(b.State) })
	return &troubles{len(all), all[:min(len(all), mostShown)]}
}

type leafRow struct {
	Name                       string
	Endpoints, Failed, Skipped int
	Gbps                       spread
	rates                      []float64
}

// Leaves is empty if they are not known.
func (r *rail) Leaves() (rows []*leafRow) {
	named := make(map[string]*leafRow)
	for _, e := range r.Endpoints {
		if e.Leaf == "" {
			continue
		}
		if named[e.Leaf] == nil {
			named[e.Leaf] = &leafRow{Name: e.Leaf}
			rows = append(rows, named[e.Leaf])
		}
		row := named[e.Leaf]
		row.Endpoints, row.rates = row.Endpoints+1, append(row.rates, e.Gbps)
		if e.State == Failed {
			row.Failed++
		} else if e.State != Passed {
			row.Skipped++
		}
	}
	for _, row := range rows {
		row.Gbps = spreadOf(row.rates, func(gbps float64) float64 { return gbps })
	}
	slices.SortStableFunc(rows, func(a, b *leafRow) int {
		return cmp.Or(b.Failed-a.Failed, b.Skipped-a.Skipped, cmp.Compare(a.Gbps.Median, b.Gbps.Median))
	})
	return rows
}

// hardwareOf returns what a vendor asks about a port.
func hardwareOf(e Endpoint, kernel string) string {
	parts := []string{e.Device}
	if e.Port > 0 {
		parts[0] += fmt.Sprint(" port ", e.Port)
	}
	for _, part := range [][2]string{
		{"on", e.Interface}, {"MTU", figure(float64(e.MTU))}, {"GUID", e.GUID}, {"PCI", e.PCI}, {"firmware", e.Firmware}, {"Linux", kernel},
	} {
		if part[1] != "" && part[1] != "-" {
			parts = append(parts, part[0]+" "+part[1])
		}
	}
	if e.GPU != "" {
		parts = append(parts, fmt.Sprintf("%s Gb/s with GPU %s and %s Gb/s with host memory", figure(e.GPUGbps), e.GPU, figure(e.HostGbps)))
	}
	return strings.TrimPrefix(strings.Join(parts, ", "), ", ")
}

// A chart is a History as two lines, in a box of chartWidth by chartHeight. Its axes begin at 0.
type chart struct {
	Pattern       Pattern
	Means, Lowest string
	Top           float64
	End           time.Duration
}

const chartWidth, chartHeight = 470, 100

// chartsOf leaves out a history that is too short to show a trend.
func (r *Report) chartsOf(rail *rail) (charts []chart) {
	const leastPoints = 5
	for _, h := range r.History {
		if h.Rail != rail.Name || len(h.Points) < leastPoints {
			continue
		}
		start := h.Points[0].Seconds
		end := max(h.Points[len(h.Points)-1].Seconds-start, 1)
		c := chart{Pattern: h.Pattern, End: time.Duration(end) * time.Second}
		c.Top = slices.MaxFunc(h.Points, func(a, b Point) int { return cmp.Compare(a.Gbps, b.Gbps) }).Gbps
		for _, p := range h.Points {
			at := func(gbps float64) string {
				return fmt.Sprintf("%.1f,%.1f ", chartWidth*(p.Seconds-start)/end, chartHeight*(1-gbps/cmp.Or(c.Top, 1)))
			}
			c.Means, c.Lowest = c.Means+at(p.Gbps), c.Lowest+at(p.LowestGbps)
		}
		charts = append(charts, c)
	}
	return charts
}
