package doctor

import (
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
)

// counters are what an end knows of the packets that it did not take. All but those of TCP only rise, and
// include other traffic.
type counters struct {
	// Overflows found no room at this end. Damaged failed a checksum, and Spoiled counts the tests that got wrong data.
	Overflows, Damaged, Spoiled uint64
	// Gaps counts a NIC's signs that a connection has lost a packet, and is nil if it has no such counter.
	Gaps *uint64 `json:",omitempty"`
	// Segments and Retransmits are those of the open TCP connections of the test, less the needless retransmits.
	Segments, Retransmits uint64
}

var (
	gapCounters      = []string{"packet_seq_err", "out_of_sequence", "rcvd_seq_err", "out_of_seq_request", "seq_err_naks_rcvd", "oos_drop_count", "res_oos_drop_count"}
	overflowCounters = []string{"out_of_buffer", "rx_roce_discards"}
)

func sum(values map[string]uint64) (total uint64) {
	for _, value := range values {
		total += value
	}
	return total
}

func (a *agent) readCounters(m medium, serverPort uint16) (c counters) {
	switch sys, port := sysfs.Device(a.facts.Device), a.facts.port().Number; {
	case m == plainIP:
		c.Damaged = udpChecksumErrors()
	case port != 0:
		c.Overflows = sum(sys.NamedCounters(port, overflowCounters...))
		if gaps := sys.NamedCounters(port, gapCounters...); len(gaps) > 0 {
			c.Gaps = new(sum(gaps))
		}
	case a.device != nil:
		if ports, _ := a.device.Ports(); len(ports) > 0 && ports[0].Drops != nil {
			c.Overflows, c.Damaged = ports[0].Drops.Overflows, ports[0].Drops.ICRCErrors
			if m == rdma { // where a datagram that finds no receive is a stray
				c.Overflows += ports[0].Drops.Stray
			}
		}
	}
	if a.flows != nil {
		c.Overflows += a.flows.overflows()
	}
	if a.facts.Transport == verbs.IWARP && serverPort != 0 {
		c.Segments, c.Retransmits = tcpCounts(a.facts.Addr, a.peer, serverPort, a.listener != nil)
	}
	if a.server != nil {
		c.Spoiled = a.server.spoiledFor(a.peer)
	}
	return c
}

func udpChecksumErrors() (count uint64) {
	self, err := procfs.Self()
	if err != nil {
		return 0
	}
	v4, _ := self.Snmp()
	v6, _ := self.Snmp6()
	for _, value := range []*float64{v4.Udp.InCsumErrors, v6.Udp6.InCsumErrors} {
		if value != nil {
			count += uint64(*value)
		}
	}
	return count
}

// tcpCounts sees iWARP in software, whose connections are the kernel's sockets. A NIC keeps its own.
func tcpCounts(local, peer netip.Addr, serverPort uint16, isServer bool) (segments, retransmits uint64) {
	family := uint8(unix.AF_INET6)
	if local.Is4() {
		family = unix.AF_INET
	}
	sockets, _ := netlink.SocketDiagTCPInfo(family)
	for _, s := range sockets {
		id, info := s.InetDiagMsg.ID, s.TCPInfo
		port := id.DestinationPort
		if isServer {
			port = id.SourcePort
		}
		if info != nil && info.State == netlink.TCP_ESTABLISHED && port == serverPort && id.Source.Equal(local.AsSlice()) && id.Destination.Equal(peer.AsSlice()) {
			segments += uint64(info.Data_segs_out)
			retransmits += uint64(info.Total_retrans - min(info.Dsack_dups, info.Total_retrans))
		}
	}
	return segments, retransmits
}

// SignsOfLoss returns a count that rises when a device repairs a loss, whichever traffic that was in. It is 0 for a
// device that shows none, or counts them for each connection.
func SignsOfLoss(device verbs.Device, port int) uint64 {
	info := device.Info()
	if gaps := sysfs.Device(info.Name).NamedCounters(port, gapCounters...); len(gaps) > 0 || info.Transport != verbs.IWARP {
		return sum(gaps)
	}
	repeated := kernelCounter("snmp", "RetransSegs")
	return repeated - min(kernelCounter("netstat", "TCPDSACKRecvSegs"), repeated) // those had only been overtaken
}

// kernelCounter reads a file of /proc/net in which lines of names and of values take turns. Package procfs lacks the newer names.
func kernelCounter(file, name string) (value uint64) {
	text, _ := os.ReadFile("/proc/self/net/" + file)
	column := -1
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if column >= 0 && column < len(fields) {
			value, _ = strconv.ParseUint(fields[column], 10, 64)
			break
		}
		column = slices.Index(fields, name)
	}
	return value
}
