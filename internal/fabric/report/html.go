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
	"slices"

	"github.com/krpingd/krpingd/internal/hostlist"
)

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.css
	pageCSS string
	//go:embed page.js
	pageJS string
)

// railData is what page.js draws from.
type railData struct {
	Names []string `json:"names"`
	// AtFault has the places of the endpoints that a finding names.
	AtFault []int `json:"atFault"`
	// Directions is base64 of five little-endian 16-bit words for each: from, to, latency, bandwidth, and the place of its outcome.
	Directions string       `json:"ways"`
	Outcomes   []wayOutcome `json:"outcomes"`
	// Latency and Gbps are the medians.
	Latency float64 `json:"latency"`
	Gbps    float64 `json:"gbps"`
}

type wayOutcome struct {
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

// Data is for the template.
func (r *rail) Data() railData {
	const maxOutcomes = 4096 // past these a failure goes without its text
	d := railData{AtFault: []int{}, Outcomes: []wayOutcome{}, Latency: r.Latency.Median, Gbps: r.Gbps.Median}
	for i, e := range r.Endpoints {
		d.Names = append(d.Names, e.Name)
		if e.State == Failed {
			d.AtFault = append(d.AtFault, i)
		}
	}
	places, packed := make(map[wayOutcome]uint16), make([]byte, 0, 10*len(r.cells))
	for _, c := range r.cells {
		o := wayOutcome{c.State, c.Error}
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

// Listed has the endpoints at fault first, and then the slowest.
func (r *rail) Listed() []Endpoint {
	const most = 1024
	rank := func(e Endpoint) float64 {
		if e.State == Failed {
			return -1
		}
		return e.Gbps
	}
	return slices.SortedStableFunc(slices.Values(r.Endpoints), func(a, b Endpoint) int { return cmp.Compare(rank(a), rank(b)) })[:min(len(r.Endpoints), most)]
}

// WriteHTML writes one page that loads nothing else.
func (r *Report) WriteHTML(to io.Writer) error {
	page, err := template.New("page").Funcs(template.FuncMap{"figure": figure, "hosts": hostlist.Compress, "drawing": r.drawingOf}).Parse(pageHTML)
	if err != nil {
		return err
	}
	w := bufio.NewWriter(to)
	err = page.Execute(w, struct {
		*Report
		Rails  []*rail
		Style  template.CSS
		Script template.JS
	}{r, r.rails(), template.CSS(pageCSS), template.JS(pageJS)})
	return cmp.Or(err, w.Flush())
}
