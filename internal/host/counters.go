package host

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

// Counters are what a host knows about the packets that it did not take. They only rise, and they include other traffic.
type Counters struct {
	// Overflows counts the packets that found no room at this host.
	Overflows      uint64 `json:",omitempty"`
	ChecksumErrors uint64 `json:",omitempty"`
	// Gaps counts a NIC's signs that a connection has lost a packet. It is nil if the device has no such counter.
	Gaps *uint64 `json:",omitempty"`
}

// These are the names that the drivers give to their counters.
var (
	gapCounters = []string{
		"packet_seq_err", "out_of_sequence", "rcvd_seq_err", "out_of_seq_request", "seq_err_naks_rcvd", "oos_drop_count", "res_oos_drop_count",
	}
	overflowCounters = []string{"out_of_buffer", "rx_roce_discards"}
)

func sum(values map[string]uint64) (total uint64) {
	for _, value := range values {
		total += value
	}
	return total
}

// ReadCounters returns the counters of one port. The port is 0 for a software device.
// withDatagrams counts a packet that matched no receive as an overflow, which is right only while datagrams are tested.
func ReadCounters(device verbs.Device, port int, withDatagrams bool) (c Counters) {
	if sys := sysfs.Device(device.Info().Name); port != 0 {
		c.Overflows = sum(sys.NamedCounters(port, overflowCounters...))
		if gaps := sys.NamedCounters(port, gapCounters...); len(gaps) > 0 {
			c.Gaps = new(sum(gaps))
		}
	} else if ports, _ := device.Ports(); len(ports) > 0 && ports[0].Drops != nil {
		c.Overflows, c.ChecksumErrors = ports[0].Drops.Overflows, ports[0].Drops.ICRCErrors
		if withDatagrams {
			c.Overflows += ports[0].Drops.Stray
		}
	}
	return c
}

// UDPChecksumErrors counts the UDP packets that this host has dropped for a wrong checksum.
func UDPChecksumErrors() (count uint64) {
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

// TCPCounts sums the open connections to one server, and leaves out needless retransmissions. It sees only software iWARP,
// because a NIC keeps its connections to itself.
func TCPCounts(local, peer netip.Addr, serverPort uint16, isServer bool) (segments, retransmits uint64) {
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
		isOurs := port == serverPort && id.Source.Equal(local.AsSlice()) && id.Destination.Equal(peer.AsSlice())
		if isOurs && info != nil && info.State == netlink.TCP_ESTABLISHED {
			segments += uint64(info.Data_segs_out)
			retransmits += uint64(info.Total_retrans - min(info.Dsack_dups, info.Total_retrans))
		}
	}
	return segments, retransmits
}

// SignsOfLoss returns a count that rises when a device retransmits a lost packet of any connection. It is 0 for a
// device that shows no such count, or that counts for each connection.
func SignsOfLoss(device verbs.Device, port int) uint64 {
	info := device.Info()
	if gaps := sysfs.Device(info.Name).NamedCounters(port, gapCounters...); len(gaps) > 0 || info.Transport != verbs.IWARP {
		return sum(gaps)
	}
	repeated := kernelCounter("snmp", "RetransSegs")
	return repeated - min(kernelCounter("netstat", "TCPDSACKRecvSegs"), repeated) // A D-SACK shows that the packet was only late.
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

// CPUTime is how long the CPUs of a machine have been busy and idle, in seconds. Both are 0 if they are not known.
type CPUTime struct{ Busy, Idle float64 }

// ReadCPUTime returns the sums of all CPUs since the machine started.
func ReadCPUTime() CPUTime {
	fs, _ := procfs.NewDefaultFS() // Stat fails too then.
	stat, _ := fs.Stat()
	t := stat.CPUTotal
	return CPUTime{Busy: t.User + t.Nice + t.System + t.IRQ + t.SoftIRQ + t.Steal, Idle: t.Idle + t.Iowait}
}
