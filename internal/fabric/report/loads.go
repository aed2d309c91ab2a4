package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

// A Pattern says who sends to whom under load.
type Pattern string

// The patterns.
const (
	Bisection Pattern = "bisection"
	Incast    Pattern = "incast"
	AllToAll  Pattern = "alltoall"
)

// Patterns returns all of them, in the order in which a burn-in runs them.
func Patterns() []Pattern { return []Pattern{Bisection, Incast, AllToAll} }

// A Load is all the rounds of one pattern on one rail. An incast has a Load for each receiver.
type Load struct {
	Pattern  Pattern `json:"pattern"`
	Rail     string  `json:"rail"`
	Receiver string  `json:"receiver,omitempty"`
	// Seconds is the time in which all senders ran, and Gbps is the payload that all receivers got in that time.
	Seconds float64  `json:"seconds"`
	Gbps    float64  `json:"gbps"`
	Senders []Sender `json:"senders"`
	// Oversubscription is the bandwidth of a pair alone, divided by what a sender gets to another leaf in a bisection.
	Oversubscription float64    `json:"oversubscription,omitempty"`
	Bystander        *Bystander `json:"bystander,omitempty"`
	// Counters says how much the counters of all ports have risen.
	Counters host.Congestion `json:"counters,omitempty"`
}

// A Sender is one endpoint's part of a load. Only an incast has a Share, which is of the whole load.
type Sender struct {
	Name  string  `json:"name"`
	Gbps  float64 `json:"gbps"`
	Share float64 `json:"share,omitempty"`
}

// A Bystander is a gentle ping between two endpoints, of which neither is the receiver of the incast.
type Bystander struct {
	From     string  `json:"from"`
	To       string  `json:"to"`
	IdleUS   float64 `json:"idle_us"`
	LoadedUS float64 `json:"loaded_us"`
}

// A History is the total bandwidth of one pattern on one rail, over the time of the run.
type History struct {
	Pattern Pattern `json:"pattern"`
	Rail    string  `json:"rail"`
	Points  []Point `json:"points"`
}

// A Point is one or more rounds in a row. The first of them began Seconds after the start of the run.
type Point struct {
	Seconds    float64 `json:"seconds"`
	Rounds     int     `json:"rounds"`
	Gbps       float64 `json:"gbps"`
	LowestGbps float64 `json:"lowest_gbps"`
}

// Ranked returns the senders, with the slowest first.
func (l Load) Ranked() []Sender {
	return slices.SortedStableFunc(slices.Values(l.Senders), func(a, b Sender) int { return cmp.Compare(a.Gbps, b.Gbps) })
}

// Title names the pattern, with the receiver of an incast.
func (l Load) Title() string {
	if l.Receiver != "" {
		return fmt.Sprintf("%s to %s", l.Pattern, l.Receiver)
	}
	return string(l.Pattern)
}

// Summary has the figures in one line.
func (l Load) Summary() string {
	parts := []string{fmt.Sprintf("%v Gb/s from %s for %v s", l.Gbps, finding.Count(len(l.Senders), "sender"), l.Seconds)}
	if ranked := l.Ranked(); len(ranked) > 1 {
		parts = append(parts, fmt.Sprintf("min/median/max of a sender %v/%v/%v Gb/s, the slowest is %s",
			ranked[0].Gbps, ranked[len(ranked)/2].Gbps, ranked[len(ranked)-1].Gbps, ranked[0].Name))
	}
	if l.Oversubscription > 0 {
		parts = append(parts, fmt.Sprintf("oversubscription %v:1", l.Oversubscription))
	}
	if b := l.Bystander; b != nil {
		parts = append(parts, fmt.Sprintf("a bystander's ping takes %v us idle and %v us under load", b.IdleUS, b.LoadedUS))
	}
	return strings.Join(parts, "; ")
}

// loadsOf returns the loads of a rail. Of many incasts it has only the slowest, and omitted counts the others.
func (r *Report) loadsOf(rail string, mostIncasts int) (loads []Load, omitted int) {
	var incasts []Load
	for _, l := range r.Loads {
		if l.Rail == rail && l.Pattern == Incast {
			incasts = append(incasts, l)
		} else if l.Rail == rail {
			loads = append(loads, l)
		}
	}
	slices.SortStableFunc(incasts, func(a, b Load) int { return cmp.Compare(a.Gbps, b.Gbps) })
	shown := min(len(incasts), mostIncasts)
	return append(loads, incasts[:shown]...), len(incasts) - shown
}
