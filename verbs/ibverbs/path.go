//go:build ibverbs

package ibverbs

// What a port and a connection tell of their link.

// #include "glue.h"
import "C"

import (
	"cmp"
	"math/bits"
	"net/netip"
	"strings"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

func (d *device) mtuOf(attr *C.struct_ibv_port_attr) int {
	if d.info.Transport == verbs.IWARP || attr.active_mtu == 0 {
		return 0
	}
	return 128 << attr.active_mtu
}

func mtuCode(mtu int) uint32 { return uint32(bits.Len(uint(mtu / 256))) }

// gbpsOf leaves out the rate that a port with no link reports, and the made-up one of a software device.
func (d *device) gbpsOf(port int, attr *C.struct_ibv_port_attr) float64 {
	if stateOf(attr) == "down" || d.isSoftware() {
		return 0
	}
	lanes := map[C.uint8_t]float64{1: 1, 16: 2, 2: 4, 4: 8, 8: 12}[attr.active_width]
	perLane := map[C.uint8_t]float64{1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100}[attr.active_speed]
	sys, ethernet := sysfs.Device(d.info.Name), 0.0
	if d.info.Transport != verbs.InfiniBand { // Before Linux 6.6, several drivers report 100 Gb/s for every link above 40.
		ethernet = sysfs.InterfaceGbps(cmp.Or(sys.Interfaces(port)...))
	}
	return cmp.Or(ethernet, sys.Gbps(port), lanes*perLane) // The field active_speed has no room for speeds above NDR.
}

func (d *device) gidsOf(port int, attr *C.struct_ibv_port_attr) (gids []verbs.GID) {
	for index := 0; index < int(attr.gid_tbl_len) && d.info.Transport != verbs.IWARP; index++ {
		if gid := d.gidAt(port, index); gid.Addr.IsValid() {
			gids = append(gids, gid)
		}
	}
	return gids
}

// gidAt is zero for an entry that is not in use.
func (d *device) gidAt(port, index int) verbs.GID {
	if d.acquire() != nil {
		return verbs.GID{}
	}
	defer d.usage.Release()
	var raw C.union_ibv_gid
	if C.ibv_query_gid(d.context, C.uint8_t(port), C.int(index), &raw) != 0 || [8]byte(raw[8:]) == [8]byte{} {
		return verbs.GID{}
	}
	gid := verbs.GID{Index: index, Addr: netip.AddrFrom16(raw), Type: "IB"}
	if d.info.Transport == verbs.RoCE {
		gid.Type, gid.Interface = sysfs.Device(d.info.Name).GIDAttributes(port, index)
		gid.Type = strings.TrimPrefix(gid.Type, "IB/")
	}
	return gid
}

func (d *device) checkMTU(mtu, port int) error {
	if mtu == 0 {
		return nil
	}
	attr, err := d.queryPort(port)
	return cmp.Or(err, provider.CheckMTU(mtu, d.mtuOf(&attr)))
}

// pathFrom has the port's MTU, if mtu is 0.
func (d *device) pathFrom(local verbs.LocalPath, mtu int) verbs.Path {
	path := verbs.Path{Port: local.Port, MTU: mtu}
	if attr, err := d.queryPort(local.Port); err == nil {
		path.Gbps, path.MTU = d.gbpsOf(local.Port, &attr), cmp.Or(mtu, d.mtuOf(&attr))
	}
	if local.GID.Addr.IsValid() {
		path.GID = d.gidAt(local.Port, local.GID.Index)
	}
	return path
}

// describePath must be called before the handshake ends. The peer may disconnect at any time after that,
// and the kernel then no longer tells the route.
func (d *device) describePath(info *verbs.ConnInfo, id *cmID, params verbs.ConnParams) {
	info.Path = d.pathOf(id, params)
	info.RequestMTU, info.Path.MTU = info.Path.MTU, cmp.Or(params.MTU, info.Path.MTU)
}

// pathOf describes the connection of an id, to which params have been applied. The MTU is that of the connection request.
func (d *device) pathOf(id *cmID, params verbs.ConnParams) verbs.Path {
	path := verbs.Path{Port: id.port()}
	attr, err := d.queryPort(path.Port)
	if err != nil {
		return path
	}
	path.Gbps = d.gbpsOf(path.Port, &attr)
	if d.info.Transport == verbs.IWARP {
		d.describeTCPFlow(&path, id)
		return path
	}
	agreed := C.krp_path_of(id.c, d.changes(params))
	path.MTU, path.GID = cmp.Or(int(agreed.mtu), d.mtuOf(&attr)), d.gidAt(path.Port, int(agreed.route.grh.sgid_index))
	d.describeFlow(&path, agreed.route, false)
	return path
}
