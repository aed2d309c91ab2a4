package host

// Priority flow control (PFC) makes a priority lossless. A host that has it on for a priority is set up to use that class.

import (
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// These numbers are those of linux/dcbnl.h.
const (
	dcbIEEEGet                            = 21
	dcbAttrName, dcbAttrIEEE              = 1, 13
	dcbAttrPFC, dcbAttrAppTable           = 2, 3
	dcbSelectorDSCP                       = 5
	dcbHeaderSize, dcbAppSize, priorities = 4, 4, 8
)

// dcbHeader is struct dcbmsg.
type dcbHeader struct{}

func (dcbHeader) Len() int          { return dcbHeaderSize }
func (dcbHeader) Serialize() []byte { return []byte{unix.AF_UNSPEC, dcbIEEEGet, 0, 0} }

// losslessClasses returns a class for each priority of an interface that has PFC. An interface with no DCB has none.
func losslessClasses(link string) []Class {
	request := nl.NewNetlinkRequest(unix.RTM_GETDCB, 0)
	request.AddData(dcbHeader{})
	request.AddData(nl.NewRtAttr(dcbAttrName, nl.ZeroTerminated(link)))
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_GETDCB)
	if err != nil || len(replies) == 0 || len(replies[0]) < dcbHeaderSize {
		return nil
	}
	return parseLosslessClasses(replies[0][dcbHeaderSize:])
}

func attribute(attributes []byte, kind uint16) []byte {
	all, _ := nl.ParseRouteAttr(attributes)
	for _, a := range all {
		if a.Attr.Type&nl.NLA_TYPE_MASK == kind {
			return a.Value
		}
	}
	return nil
}

func parseLosslessClasses(reply []byte) (classes []Class) {
	ieee := attribute(reply, dcbAttrIEEE)
	pfc := attribute(ieee, dcbAttrPFC) // The second byte of struct ieee_pfc has a bit for each priority.
	apps, _ := nl.ParseRouteAttr(attribute(ieee, dcbAttrAppTable))
	var mapped [priorities][]uint8
	for _, app := range apps {
		if v := app.Value; len(v) >= dcbAppSize && v[0] == dcbSelectorDSCP && v[1] < priorities {
			mapped[v[1]] = append(mapped[v[1]], uint8(nl.NativeEndian().Uint16(v[2:])))
		}
	}
	for priority, dscps := range mapped {
		if len(pfc) < 2 || pfc[1]>>priority&1 == 0 {
			continue
		}
		if dscps == nil { // By default the top three bits of the DSCP are the priority.
			first := uint8(priority * priorities)
			dscps = []uint8{first, first + 2}
		}
		if slices.Contains(dscps, usualLosslessDSCP) {
			dscps = []uint8{usualLosslessDSCP}
		}
		classes = append(classes, classOfDSCP(slices.Min(dscps)))
	}
	return classes
}
