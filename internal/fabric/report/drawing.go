package report

// This file lays out the drawing of a rail's switches. page.html turns it into SVG.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/finding"
)

// A drawing has one row for each tier, with the leaves at the bottom and their hosts below them.
type drawing struct {
	Width, Height int
	// Cables is the path data of all cables.
	Cables   string
	Switches []box
	Hosts    []box
	Faults   []arrow
}

type box struct {
	X, Y, Width, Height int
	// Label is empty if there is no room for it. It reads upwards if IsUpright is set.
	Name, Label string
	IsUpright   bool
	// State is Unconfirmed for a switch at one end of a faulty link.
	State State
}

// CentreX is for the template.
func (b box) CentreX() int { return b.X + b.Width/2 }

// CentreY is for the template.
func (b box) CentreY() int { return b.Y + b.Height/2 }

type arrow struct {
	X1, Y1, X2, Y2 int
	Name           string
}

const (
	pageWidth = 1130
	// A switch has at least narrowSlot. With wideSlot, the names of switches and hosts are written across.
	narrowSlot, wideSlot, widestBox = 17, 90, 150
	flatHeight, uprightHeight       = 28, 96
	tierGap, hostGap, hostSquare    = 110, 12, 7
	namedHostHeight, mostNamedHosts = 20, 8
	letterWidth                     = 7
	// mostCables is where the lines would only be a grey area.
	mostCables = 16384
)

// shorten keeps the end of a name, where names usually differ, unless the name has a domain.
func shorten(name string, pixels int) string {
	if host, _, _ := strings.Cut(name, "."); strings.ContainsFunc(host, func(r rune) bool { return r > '9' }) {
		name = host
	}
	letters, room := []rune(name), pixels/letterWidth
	if len(letters) <= room {
		return name
	}
	return "…" + string(letters[len(letters)-room+1:])
}

// drawingOf returns nil if the rail's switches are not known.
func (r *Report) drawingOf(rail *rail) *drawing {
	i := slices.IndexFunc(r.Networks, func(n Network) bool { return n.Rail == rail.Name })
	if i < 0 {
		return nil
	}
	network, d := r.Networks[i], &drawing{Width: pageWidth}
	d.placeSwitches(network)
	d.placeHosts(rail.Endpoints)
	var cables strings.Builder
	if len(network.Cables) > mostCables {
		network.Cables = nil
	}
	for _, cable := range network.Cables {
		a := between(d.Switches[cable[0]], d.Switches[cable[1]])
		fmt.Fprintf(&cables, "M%d %dL%d %d", a.X1, a.Y1, a.X2, a.Y2)
	}
	d.Cables = cables.String()
	for _, f := range r.Findings {
		if f.Rail == rail.Name {
			d.mark(f)
		}
	}
	return d
}

func (d *drawing) placeSwitches(network Network) {
	tiers := make(map[int][]int)
	top := 0
	for i, s := range network.Switches {
		tiers[s.Tier], top = append(tiers[s.Tier], i), max(top, s.Tier)
		d.Width = max(d.Width, narrowSlot*len(tiers[s.Tier]))
	}
	d.Switches = make([]box, len(network.Switches))
	for tier := top; tier >= 0; tier-- {
		members := tiers[tier]
		if tier > 0 { // The leaves are in the order of their hosts.
			slices.SortStableFunc(members, func(a, b int) int {
				a0, b0 := network.Switches[a].Name, network.Switches[b].Name
				return cmp.Or(len(a0)-len(b0), strings.Compare(a0, b0))
			})
		}
		slot := d.Width / max(len(members), 1)
		shape := box{Y: d.Height + 1, Width: min(slot-2, widestBox), Height: flatHeight, IsUpright: slot < wideSlot, State: Passed}
		if shape.IsUpright {
			shape.Height = uprightHeight
		}
		for place, i := range members {
			b := shape
			b.X, b.Name = (2*place+1)*d.Width/(2*len(members))-b.Width/2, network.Switches[i].Name
			b.Label = shorten(b.Name, max(b.Width, b.Height))
			d.Switches[i] = b
		}
		d.Height += shape.Height + min(tier, 1)*tierGap
	}
}

func (d *drawing) placeHosts(endpoints []Endpoint) {
	members, top := make(map[string][]Endpoint), d.Height+hostGap
	for _, e := range endpoints {
		members[e.Leaf] = append(members[e.Leaf], e)
	}
	for _, leaf := range d.Switches {
		own := members[leaf.Name]
		for i, e := range own {
			b := box{X: leaf.X, Y: top + i*namedHostHeight, Width: leaf.Width, Height: namedHostHeight - 2, Name: e.Name, State: e.State}
			if leaf.IsUpright || len(own) > mostNamedHosts {
				columns := leaf.Width / hostSquare
				b.X, b.Y, b.Width, b.Height = leaf.X+i%columns*hostSquare, top+i/columns*hostSquare, hostSquare-1, hostSquare-1
			} else {
				b.Label = shorten(e.Name, b.Width)
			}
			d.Hosts, d.Height = append(d.Hosts, b), max(d.Height, b.Y+b.Height+2)
		}
	}
}

// between joins the facing edges of two boxes.
func between(from, to box) arrow {
	a := arrow{X1: from.CentreX(), Y1: from.Y, X2: to.CentreX(), Y2: to.Y}
	if from.Y < to.Y {
		a.Y1 += from.Height
	} else if to.Y < from.Y {
		a.Y2 += to.Height
	}
	return a
}

// mark leaves a host's cable unmarked, because the host itself is shown as failed.
func (d *drawing) mark(f finding.Finding) {
	find := func(name string) int { return slices.IndexFunc(d.Switches, func(b box) bool { return b.Name == name }) }
	for _, name := range f.Switches {
		if i := find(name); i >= 0 {
			d.Switches[i].State = Failed
		}
	}
	for _, link := range f.Links {
		if from, to := find(link.From), find(link.To); from >= 0 && to >= 0 {
			a := between(d.Switches[from], d.Switches[to])
			a.Name = fmt.Sprintf("%s: %v", f.Cause, link)
			d.Faults = append(d.Faults, a)
			for _, i := range []int{from, to} {
				if d.Switches[i].State == Passed {
					d.Switches[i].State = Unconfirmed
				}
			}
		}
	}
}
