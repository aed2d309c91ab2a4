package host

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
)

// LinkErrors has the counters of a port's physical link, by name. Congestion and a peer's faults do not raise them.
type LinkErrors map[string]uint64

// These two counters also rise while a healthy link comes up.
const linkDowned, carrierDowns = "link_downed", "carrier_down_count"

// ReadLinkErrors returns the counters that a port has. Most Ethernet drivers keep them only for the network interface, which is link.
func ReadLinkErrors(device string, port int, transport verbs.Transport, link string) LinkErrors {
	counters := sysfs.Device(device).NamedCounters(port,
		"symbol_error", "port_rcv_errors", "link_error_recovery", "local_link_integrity_errors", "excessive_buffer_overrun_errors", linkDowned)
	if transport != verbs.InfiniBand && link != "" {
		maps.Copy(counters, sysfs.InterfaceCounters(link, "rx_crc_errors", carrierDowns))
	}
	return counters
}

// SinceBoot returns the counts that a healthy link would not have.
func (now LinkErrors) SinceBoot() LinkErrors {
	const toleratedDowns = 2 // A healthy link goes down this often while its host boots.
	counts := maps.Clone(now)
	maps.DeleteFunc(counts, func(name string, count uint64) bool {
		return count == 0 || (name == linkDowned || name == carrierDowns) && count <= toleratedDowns
	})
	return counts
}

// Since returns how much each counter has risen. It leaves out those that have not.
func (now LinkErrors) Since(earlier LinkErrors) LinkErrors {
	risen := make(LinkErrors)
	for name, before := range earlier {
		if now[name] > before {
			risen[name] = now[name] - before
		}
	}
	return risen
}

// Saturated returns the counters that have reached the top of their range, where InfiniBand stops counting.
func (now LinkErrors) Saturated() LinkErrors {
	tops := LinkErrors{
		"symbol_error": 1<<16 - 1, "port_rcv_errors": 1<<16 - 1, "link_error_recovery": 1<<8 - 1, linkDowned: 1<<8 - 1,
		"local_link_integrity_errors": 1<<4 - 1, "excessive_buffer_overrun_errors": 1<<4 - 1,
	}
	maps.DeleteFunc(tops, func(name string, top uint64) bool { return now[name] != top })
	return tops
}

func (now LinkErrors) String() string {
	var counts []string
	for _, name := range slices.Sorted(maps.Keys(now)) {
		counts = append(counts, fmt.Sprint(name, " ", now[name]))
	}
	return strings.Join(counts, ", ")
}
