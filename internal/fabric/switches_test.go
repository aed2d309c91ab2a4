package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/internal/topology"
	"github.com/krpingd/krpingd/verbs"
)

// drawSpoils adds faults of which no two are on one cable, or on a switch and one of its cables.
func (c *clos) drawSpoils(random *rand.Rand, count int) {
	hosts := max(c.pods, 1) * c.leaves * c.hostsPerLeaf
	for len(c.spoiled) < count {
		path := c.pathOf(random.IntN(hosts), random.IntN(hosts), uint16(random.Uint32()))
		if len(path) < 5 {
			continue
		}
		at := 1 + random.IntN(len(path)-1)
		s := spoil{from: path[at-1], to: path[at]}
		s.cause = []finding.Cause{finding.BadPath, finding.Loss, finding.MTUBlackHole, finding.Slow}[random.IntN(4)]
		if s.cause == finding.Loss {
			s.rate, s.isSwitch = 0.003+0.007*random.Float64(), s.to.tier > 0 && random.IntN(2) == 0
		}
		overlaps := func(old spoil) bool {
			isOnOneHost := old.from.tier+old.to.tier < 0 && s.from.tier+s.to.tier < 0 && (old.from == s.to || old.to == s.from) && c.hostsPerLeaf == 1
			return old.from == s.from && old.to == s.to || old.from == s.to && old.to == s.from || isOnOneHost ||
				old.isSwitch && (old.to == s.from || old.to == s.to) || s.isSwitch && (s.to == old.from || s.to == old.to)
		}
		if !slices.ContainsFunc(c.spoiled, overlaps) {
			c.spoiled = append(c.spoiled, s)
		}
	}
}

// withNames replaces the addresses by which a report knows the switches.
func withNames(text string) string {
	words := strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || r == '>' || r == ';' })
	slices.SortFunc(words, func(a, b string) int { return len(b) - len(a) })
	for _, word := range words {
		if addr, err := netip.ParseAddr(word); err == nil {
			text = strings.ReplaceAll(text, word, switchAt(addr).String())
		}
	}
	all := strings.Split(text, "; ")
	slices.Sort(all)
	return strings.Join(all, "; ")
}

// TestFaultsBetweenTheSwitchesAreNamed runs $CASES cases. One in 50 may be inexact, but none may blame a healthy part alone.
func TestFaultsBetweenTheSwitchesAreNamed(t *testing.T) {
	cases, _ := strconv.Atoi(cmp.Or(os.Getenv("CASES"), "100"))
	inexact := 0
	for seed := range uint64(cases) {
		random := rand.New(rand.NewPCG(seed, 29))
		c := &clos{madeUp: &madeUp{seed: seed}, leaves: 3 + random.IntN(4), spines: 2 + random.IntN(3), hostsPerLeaf: 2 + random.IntN(3),
			isUnnumbered: random.IntN(2) == 0, hasNoNames: random.IntN(3) == 0}
		if random.IntN(4) == 0 {
			c.pods, c.cores, c.leaves = 3, 2, 3
		}
		c.drawSpoils(random, random.IntN(3))
		r := c.mustRun(t, Options{IsQuick: c.pods > 1})
		i := slices.IndexFunc(r.Hosts, func(h report.Host) bool { return h.State == report.Skipped })
		if i >= 0 && c.hostsPerLeaf > 3 && len(c.spoiled) < 2 {
			t.Errorf("case %d has left %s untested", seed, r.Hosts[i].Name)
		}
		got, want := withNames(placed(r)), c.expected()
		if got == want {
			continue
		}
		inexact++
		t.Logf("case %d, %dx%dx%dx%d, unnumbered %v, no names %v: got %q, want %q", seed, c.pods, c.leaves, c.spines, c.hostsPerLeaf,
			c.isUnnumbered, c.hasNoNames, got, want)
		for _, f := range r.Findings {
			t.Log(f.Text)
		}
		for one := range strings.SplitSeq(got, "; ") {
			isFaulty := func(part string) bool { return strings.Contains(want, part) }
			if parts := strings.Fields(one); len(parts) > 1 && !slices.ContainsFunc(parts[1:], isFaulty) {
				t.Errorf("case %d blames a healthy part: %s", seed, one)
			}
		}
	}
	if 50*inexact > cases {
		t.Errorf("%d of %d cases were not exactly right", inexact, cases)
	}
}

func leaf(number int) hop  { return hop{0, number - 1} }
func spine(number int) hop { return hop{1, number - 1} }

func readTopology(t *testing.T, paths ...string) Options {
	files, err := topology.ReadFiles(paths)
	testenv.Must(t, err)
	return Options{Topology: files}
}

func TestNoHostIsBlamedIfThePathsAreNotKnown(t *testing.T) {
	conf := filepath.Join(t.TempDir(), "topology.conf")
	testenv.Must(t, os.WriteFile(conf, []byte("SwitchName=leaf1 Nodes=node[01-04]\nSwitchName=leaf2 Nodes=node[05-08]\n"+
		"SwitchName=leaf3 Nodes=node[09-12]\nSwitchName=leaf4 Nodes=node[13-16]\n"), 0o600))
	dead, lossy := spoil{from: leaf(3), to: spine(2), cause: finding.BadPath}, spoil{from: spine(1), to: leaf(3), cause: finding.Loss, rate: 0.01}
	for name, c := range map[string]struct {
		clos
		spoil
		want, text string
	}{
		"own ports":       {clos{ignoresPorts: true}, dead, "bad_path leaf3", "one uplink of leaf3 (for packets that leave it)"},
		"own ports, loss": {clos{ignoresPorts: true}, lossy, "loss leaf3", "uplink"},
		"spraying":        {clos{sprays: true}, dead, "loss leaf3", "do not follow the known paths"},
		"silent spines":   {clos{isSilent: true}, dead, "bad_path leaf3", "paths of these flows are not known"},
		"one subnet":      {clos{isFlat: true}, dead, "bad_path leaf3", "one uplink of leaf3"},
		"a dead spine": {clos{}, spoil{to: spine(2), isSwitch: true, cause: finding.BadPath},
			"bad_path a silent switch between leaf[1-4]", "nothing"},
		"a lossy, silent spine": {clos{isSilent: true}, spoil{to: spine(2), isSwitch: true, cause: finding.Loss, rate: 0.01},
			"loss a switch or link between leaf[1-4]", "not known"},
	} {
		t.Run(name, func(t *testing.T) {
			c.leaves, c.spines, c.hostsPerLeaf, c.spoiled = 4, 4, 4, []spoil{c.spoil}
			r := c.mustRun(t, readTopology(t, conf))
			testenv.Equal(t, "findings", placed(r), c.want)
			testenv.Contains(t, r.Findings[0].Text, c.text)
			if share := r.Findings[0].FlowShare; c.cause == finding.BadPath && !c.sprays && !c.isSwitch && (share < 0.15 || share > 0.4) {
				t.Errorf("a quarter of the flows were dead, and the report says %v", share)
			}
		})
	}
}

func TestLinksThatCannotBeToldApartAreAllListed(t *testing.T) {
	c := &clos{leaves: 2, spines: 2, hostsPerLeaf: 3, spoiled: []spoil{{from: leaf(1), to: spine(2), cause: finding.MTUBlackHole}}}
	r := c.mustRun(t, Options{})
	testenv.Equal(t, "findings", len(r.Findings), 1)
	links := r.Findings[0].Links
	slices.SortFunc(links, func(a, b finding.Link) int { return strings.Compare(a.From, b.From) })
	testenv.Equal(t, "findings", placed(r), "mtu_black_hole leaf1>spine2 spine2>leaf2")
	testenv.Contains(t, r.Findings[0].Text, "cannot tell them apart")
}

func TestSlurmGivesTheLeavesWithNoFile(t *testing.T) {
	c := &clos{madeUp: new(madeUp), leaves: 3, spines: 2, hostsPerLeaf: 3, spoiled: []spoil{{from: leaf(2), to: spine(1), cause: finding.BadPath}}}
	c.describe = func(host int, a *Arrival) { a.SlurmLeaf = fmt.Sprint("rack", host/3+1) }
	testenv.Equal(t, "findings", placed(c.mustRun(t, Options{})), "bad_path rack2")
}

// ibsimCluster has the hosts of the files that ibsim and opensm have made. opensm sends each leaf's second host by spine2.
func ibsimCluster(firstGUID uint64, spoiled ...spoil) *clos {
	c := &clos{madeUp: new(madeUp), leaves: 4, spines: 2, hostsPerLeaf: 3, spoiled: spoiled, spineFor: func(to int) int { return to % 3 % 2 }}
	c.describe = func(host int, a *Arrival) {
		e := &a.Ports[0].Endpoint
		e.Transport, e.PathMTU, e.LID = verbs.InfiniBand, 4096, []int{1, 5, 8, 10, 11, 12, 13, 14, 15, 16, 17, 18}[host]
		guid := firstGUID + 2*uint64(host)
		e.Local.GID.Addr = netip.MustParseAddr(fmt.Sprintf("fe80::%x:%x", guid>>16, guid&0xffff))
		*e = e.WithoutIP()
	}
	return c
}

func TestAnInfiniBandLinkIsNamedFromTheToolsOutput(t *testing.T) {
	const cables, routes, firstGUID = "../topology/testdata/ibnetdiscover.txt", "../topology/testdata/dump_fts.txt", 0x100001
	lossy := spoil{from: leaf(3), to: spine(2), cause: finding.Loss, rate: 0.005}
	r := ibsimCluster(firstGUID, lossy).mustRun(t, readTopology(t, cables, routes))
	testenv.Equal(t, "findings", placed(r), "loss leaf3>spine2")
	testenv.Equal(t, "link", r.Findings[0].Links[0], finding.Link{From: "leaf3", To: "spine2", FromPort: 8, ToPort: 3})
	testenv.Equal(t, "coverage", [2]int{r.Coverage.Links, r.Coverage.KnownLinks}, [2]int{16, 16})
	slow := spoil{from: spine(1), to: leaf(2), cause: finding.Slow}
	testenv.Equal(t, "findings", placed(ibsimCluster(firstGUID, slow).mustRun(t, readTopology(t, cables, routes))), "slow spine1>leaf2")
	testenv.Equal(t, "findings with no routes", placed(ibsimCluster(firstGUID, lossy).mustRun(t, readTopology(t, cables))), "loss leaf3")

	other := ibsimCluster(0x300001)
	other.hosts, other.outer = 12, other
	_, err := other.run(t.Context(), readTopology(t, cables, routes))
	testenv.Contains(t, fmt.Sprint(err), "describes another cluster")
}

func TestAPassSaysHowManyLinksItCovers(t *testing.T) {
	r := (&clos{leaves: 6, spines: 8, hostsPerLeaf: 2}).mustRun(t, Options{})
	testenv.Equal(t, "verdict", r.Verdict, finding.Passed)
	testenv.Equal(t, "coverage", [3]int{r.Coverage.Links, r.Coverage.KnownLinks, r.Coverage.UntracedFlows}, [3]int{96, 96, 0})
	testenv.Equal(t, "leaf", r.Endpoints[11].Leaf, "leaf6")
}

// BenchmarkSwitches names five faults in three tiers. The peak is the process's, so run one case at a time.
// $REPORTS names a folder in which to keep the pages.
func BenchmarkSwitches(b *testing.B) {
	for _, shape := range []clos{
		{leaves: 64, spines: 16, hostsPerLeaf: 16},
		{pods: 5, leaves: 18, spines: 18, cores: 18, hostsPerLeaf: 18},
		{pods: 16, leaves: 32, spines: 32, cores: 32, hostsPerLeaf: 32},
	} {
		name := strconv.Itoa(max(shape.pods, 1) * shape.leaves * shape.hostsPerLeaf)
		b.Run(name, func(b *testing.B) {
			var r *report.Report
			for b.Loop() {
				c := shape
				c.madeUp, c.background = &madeUp{seed: 1}, 1e-5
				c.drawSpoils(rand.New(rand.NewPCG(5, 29)), 5)
				r = c.mustRun(b, Options{IsQuick: true})
				testenv.Equal(b, "findings", placed(r), c.expected())
			}
			file, err := os.Create(filepath.Join(cmp.Or(os.Getenv("REPORTS"), b.TempDir()), "switches"+name+".html"))
			testenv.Must(b, err)
			testenv.Must(b, errors.Join(r.WriteHTML(file), file.Close()))
			var usage unix.Rusage
			testenv.Must(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
			b.ReportMetric(float64(usage.Maxrss>>10), "peak-MiB")
		})
	}
}
