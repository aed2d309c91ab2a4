//go:build ibverbs

package ibverbs

// Verbs has no attribute for a source port. A RoCEv2 driver derives the UDP source port from the flow label of the
// QP's route, so a connection chooses its port by choosing that label. No call returns the port, so it is reported
// only for the drivers that are known to use the kernel's mapping.

// #include "glue.h"
import "C"

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

const (
	vendorIntel    = 0x8086
	vendorMellanox = 0x02c9
	// The PCI IDs of the ConnectX-3 family, whose driver mlx4 ignores the flow label.
	firstMlx4Part, lastMlx4Part = 0x1002, 0x1010

	// portBits is how many low bits of a source port come from the flow label.
	portBits = 14
	portMask = 1<<portBits - 1
)

// sourcePortOf is the kernel's rdma_flow_label_to_udp_sport, which folds the label's upper 6 bits into its lower 14.
func sourcePortOf(label uint32) uint16 {
	return verbs.FirstFlowPort | uint16((label^label>>portBits)&portMask)
}

// flowLabelFor returns a label that gives the source port, or 0 for port 0. A driver replaces the label 0
// by a hash of the QP numbers, so every other label has an upper bit set.
func flowLabelFor(sourcePort uint16) uint32 {
	if sourcePort == 0 {
		return 0
	}
	return 1<<portBits | uint32(sourcePort&portMask^1)
}

// kernelRelease returns the major and minor version of Linux, or zeros if it cannot be read.
func kernelRelease() []int {
	var name unix.Utsname
	var major, minor int
	if unix.Uname(&name) == nil {
		_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	}
	return []int{major, minor}
}

// followsFlowLabel reports whether the driver of a device is known to use the kernel's mapping in that release of Linux.
func followsFlowLabel(vendor, part uint32, release []int) bool {
	switch vendor {
	case vendorMellanox:
		return (part < firstMlx4Part || part > lastMlx4Part) && slices.Compare(release, []int{5, 8}) >= 0
	case vendorIntel, vendorRxe:
		return slices.Compare(release, []int{5, 17}) >= 0
	}
	return false
}

// describeFlow adds what a QP's route tells to a path that has its GID. InfiniBand has a traffic class only on
// a global route. Only RoCEv2 has a source port, and drivers differ in how they choose it for datagrams.
func (d *device) describeFlow(path *verbs.Path, route C.struct_ibv_ah_attr, isDatagram bool) {
	if route.is_global == 0 {
		return
	}
	path.TOS, path.HasTOS = uint8(route.grh.traffic_class), true
	if label := uint32(route.grh.flow_label); label != 0 && d.followsFlowLabel && !isDatagram && path.GID.Type == "RoCE v2" {
		path.SourcePort = sourcePortOf(label)
	}
}

// describeTCPFlow is describeFlow for iWARP. On a NIC, the port mapper may give the connection another TCP port
// than the id has. siw has no port mapper, but it ignores the type of service.
func (d *device) describeTCPFlow(path *verbs.Path, id *cmID) {
	switch {
	case d.isSiw():
		path.SourcePort = id.local().Port()
	case id.tos != nil:
		path.TOS, path.HasTOS = *id.tos&^provider.ECNBits, true
	}
}
