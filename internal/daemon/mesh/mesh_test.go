package mesh

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func names(n int) (entries []string) {
	for i := range n {
		entries = append(entries, fmt.Sprint("node", i))
	}
	return entries
}

func TestEveryNodeIsWatchedAndNoneProbesMoreThanALimit(t *testing.T) {
	for n, each := range map[int]int{2: 1, maxPeers + 1: maxPeers, maxPeers + 2: sampleSize, 300: sampleSize} {
		entries, watchers := names(n), make(map[string]int)
		for _, self := range entries {
			peers := sample(entries, self)
			testenv.Equal(t, "peers", len(peers), each)
			testenv.Equal(t, "probes itself", slices.Contains(peers, self), false)
			for _, peer := range peers {
				watchers[peer]++
			}
		}
		for _, entry := range entries {
			testenv.Equal(t, "watchers", watchers[entry], each)
		}
	}
}

func TestANodeThatJoinsChangesOneProbeOfAFew(t *testing.T) {
	before, after := names(300), names(301)
	slices.Reverse(after)
	changed := 0
	for _, self := range before {
		old := sample(before, self)
		changed += len(slices.DeleteFunc(sample(after, self), func(peer string) bool { return slices.Contains(old, peer) }))
	}
	testenv.Equal(t, "probes that changed", changed, sampleSize)
}

func TestEachPortProbesThePeersAddressInItsRail(t *testing.T) {
	all := ports{inUse: make(map[string]host.Endpoint)}
	for number, text := range []string{"10.0.0.1/24", "10.1.0.1/24"} {
		e := host.Endpoint{Device: "nic", Port: number + 1, Addrs: []netip.Prefix{netip.MustParsePrefix(text)}}
		all.inUse[labelOf(e)] = e
	}
	for addrs, want := range map[string]string{
		"192.0.2.2 10.0.0.2 10.1.0.2": "nic 10.0.0.2, nic:2 10.1.0.2",
		"10.1.0.2":                    "nic:2 10.1.0.2",
		"10.9.0.2":                    "nic 10.9.0.2, nic:2 10.9.0.2",
		"2001:db8::2":                 "nic invalid IP, nic:2 invalid IP",
	} {
		p := peer{entry: "peer"}
		for text := range strings.FieldsSeq(addrs) {
			p.addrs = append(p.addrs, netip.MustParseAddr(text))
		}
		var got []string
		for _, to := range all.targets([]peer{p}) {
			got = append(got, to.device+" "+to.addr.String())
			testenv.Equal(t, "has a problem", to.problem != "", !to.addr.IsValid())
		}
		testenv.Equal(t, addrs, strings.Join(got, ", "), want)
	}
}

func TestAnAnswerThatWaitedForTheEndOfAnOutageIsNotTheMedian(t *testing.T) {
	w := newWatch(&Mesh{}, labels{})
	w.record(t.Context(), probe.Sample{Latency: 2 * time.Second})
	testenv.Equal(t, "the median of one answer", w.snapshot().medianLatency(), 0)
	w.record(t.Context(), probe.Sample{Latency: time.Millisecond})
	testenv.Equal(t, "the median of two answers", w.snapshot().medianLatency(), time.Millisecond)
}
