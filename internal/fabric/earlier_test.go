package fabric

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/hostlist"
	"github.com/krpingd/krpingd/internal/testenv"
)

// changes is the findings in short, with the mended ones last.
func changes(r *report.Report) string {
	var all []string
	for _, f := range r.Findings {
		all = append(all, fmt.Sprint(f.Change, " ", f.Cause, " ", report.Subject(f)))
	}
	for _, f := range r.Mended {
		all = append(all, fmt.Sprint("mended ", f.Cause, " ", report.Subject(f)))
	}
	return strings.Join(all, "; ")
}

func TestARetestTakesTheSuspectsAndAMajorityThatPassed(t *testing.T) {
	for want, faults := range map[string][]fault{
		"node[01,03,08,14]":          {at(inPort, finding.Blocked, 2)},
		"node[01,03,08-09,15]":       {at(inLink, finding.Blocked, 2, 8)},
		"node[01,05,08,14]":          {at(inAgent, finding.NotTested, 4)},
		"node[01-20]":                {at(inRail, finding.Blocked)},
		"there is nothing to retest": nil,
	} {
		earlier := (&madeUp{hosts: 20, faults: faults}).mustRun(t, Options{})
		all, err := hostlist.Parse("node[01-20]")
		testenv.Must(t, err)
		hosts, err := HostsToRetest(earlier, all)
		testenv.Contains(t, fmt.Sprint(hostlist.Compress(hosts), " ", err), want)
	}
}

func TestAFindingIsMendedOnlyIfItWasTestedAgain(t *testing.T) {
	blocked, slow, inClass := at(inPort, finding.Blocked, 2), at(inPort, finding.Slow, 4), at(inPort, finding.Blocked, 2)
	inClass.tos = 8
	tos8 := Options{Classes: []host.Class{{Kind: host.TOS, Value: 8}}}
	for _, c := range []struct {
		before, after []fault
		first, second Options
		want          string
	}{
		{before: []fault{blocked, slow}, after: []fault{slow}, want: "remains slow node05; mended blocked node03"},
		{before: []fault{slow}, after: []fault{at(inPort, finding.Blocked, 4)}, want: "new blocked node05"},
		{before: []fault{blocked}, after: []fault{at(inAgent, finding.NotTested, 2)}, want: "new not_tested node03"},
		{before: []fault{inClass}, after: []fault{inClass}, first: tos8, want: "new not_tested node03"},
		{before: []fault{inClass}, first: tos8, second: tos8, want: "mended blocked node03"},
		{before: []fault{slow}, first: Options{Bounds: report.Bounds{MinGbps: 300}}, want: "new not_tested node05"},
		{before: []fault{at(inLink, finding.Blocked, 1, 5)}, second: Options{IsQuick: true}, want: "new not_tested node[02,06]"},
		{before: []fault{at(inRail, finding.Blocked)}, want: "mended blocked the rail 10.0.0.0/16"},
	} {
		c.second.Retested = (&madeUp{hosts: 8, faults: c.before}).mustRun(t, c.first)
		testenv.Equal(t, "the changes", changes((&madeUp{hosts: 8, faults: c.after}).mustRun(t, c.second)), c.want)
	}
}

func TestALinkIsNotMendedIfNoFlowHasCrossedIt(t *testing.T) {
	broken := leafSpine(4, 3, 3)
	broken.spoiled = []spoil{{from: hop{0, 1}, to: hop{1, 2}, cause: finding.Loss, rate: 0.01}}
	retest := Options{Retested: broken.mustRun(t, Options{})}
	testenv.Equal(t, "with a new cable", changes(leafSpine(4, 3, 3).mustRun(t, retest)), "mended loss the link from leaf2 to spine3")
	testenv.Equal(t, "with the spine turned off", changes(leafSpine(4, 2, 3).mustRun(t, retest)), "new not_tested the network")
}

func TestAReportOfTheFirstReleaseCanBeRetested(t *testing.T) {
	earlier, err := report.ReadFile("report/testdata/format1.json")
	testenv.Must(t, err)
	now := (&madeUp{hosts: len(earlier.Hosts)}).mustRun(t, Options{Retested: earlier})
	testenv.Equal(t, "nothing is mended on other devices", len(now.Mended), 0)
	testenv.Equal(t, "the verdict", now.Verdict, finding.Incomplete)
	var text bytes.Buffer
	testenv.Must(t, now.WriteJSON(&text))
	testenv.Contains(t, text.String(), `"mended":[]`)
}
