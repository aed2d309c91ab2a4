package host

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/safchain/ethtool"

	"github.com/krpingd/krpingd/internal/base/sysfs"
)

// Congestion has the counters that show how a RoCE port copes with a full queue. A counter that the port lacks is left out.
type Congestion map[string]uint64

// These are the keys of a Congestion, and of the field counters in the reports of fabric.
const (
	// SequenceErrors counts the signs that a connection has lost a packet.
	SequenceErrors = "sequence_errors"
	// ECNMarks counts the packets that arrived with a switch's mark, and CNPs counts the notifications that slow a sender down.
	ECNMarks = "ecn_marks"
	CNPs     = "cnps"
	// LinkPauses counts the pause frames that stop all priorities at once.
	LinkPauses = "link_pauses"
	// pausesOfPriority, with a digit after it, counts the pause frames of PFC.
	pausesOfPriority = "pauses_priority"
)

// These are the names that mlx5, bnxt_re and irdma, or their Ethernet drivers, give to those counters. Both directions count.
var (
	congestionCounters = map[string][]string{
		SequenceErrors: gapCounters,
		ECNMarks:       {"np_ecn_marked_roce_packets", "rx_ecn_marked_pkts", "RxECNMrkd"},
		CNPs:           {"np_cnp_sent", "rp_cnp_handled", "tx_cnp_pkts", "rx_cnp_pkts", "cnpSent", "cnpHandled"},
		LinkPauses:     {"rx_pause_ctrl_phy", "tx_pause_ctrl_phy", "rx_pause_frames", "tx_pause_frames", "link_xoff_rx.nic", "link_xoff_tx.nic"},
	}
	priorityPauses = regexp.MustCompile(`^[rt]x_(?:prio([0-7])_pause|pfc_ena_frames_pri([0-7])|priority_([0-7])_xoff\.nic)$`)
)

// ReadCongestion returns the counters of an endpoint's port and of its network interface.
func ReadCongestion(e Endpoint) Congestion {
	counters := make(map[string]uint64)
	maps.Copy(counters, sysfs.Device(e.Device).Counters(e.Port))
	if tool, err := ethtool.NewEthtool(); err == nil {
		defer tool.Close()
		statistics, _ := tool.Stats(e.Link) // An interface that has none adds none.
		maps.Copy(counters, statistics)
	}
	return congestionOf(counters)
}

func congestionOf(counters map[string]uint64) Congestion {
	c := make(Congestion)
	for name, count := range counters {
		if match := priorityPauses.FindStringSubmatch(name); match != nil {
			c[pausesOfPriority+strings.Join(match[1:], "")] += count
		}
		for key, names := range congestionCounters {
			if slices.Contains(names, name) {
				c[key] += count
			}
		}
	}
	return c
}

// AddRise adds how much each counter has risen between two readings.
func (c Congestion) AddRise(earlier, later Congestion) {
	for key, count := range later {
		if before, isKnown := earlier[key]; isKnown {
			c[key] += max(count, before) - before
		}
	}
}

// PausedPriorities returns the priorities that have had a pause. isCounted is false if the ports have no such counters.
func (c Congestion) PausedPriorities() (paused []string, isCounted bool) {
	for _, key := range slices.Sorted(maps.Keys(c)) {
		priority, isPause := strings.CutPrefix(key, pausesOfPriority)
		isCounted = isCounted || isPause
		if isPause && c[key] > 0 {
			paused = append(paused, priority)
		}
	}
	return paused, isCounted
}
