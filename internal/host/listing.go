package host

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/internal/devices"
)

// fields leaves out what is not known.
type fields []string

func (f *fields) add(format, value string) {
	if value != "" && value != "0" {
		*f = append(*f, fmt.Sprintf(format, value))
	}
}

func (f *fields) addNode(format string, node *int) {
	if node != nil {
		*f = append(*f, fmt.Sprintf(format, strconv.Itoa(*node)))
	}
}

func (p Port) dropCounts() string {
	if p.drops == nil {
		return ""
	}
	var counts []string
	for _, c := range stats.EachDrop(p.drops) {
		counts = append(counts, fmt.Sprint(c.Name, ":", *c.Value))
	}
	return strings.Join(counts, ",")
}

func link(speed float64, width int) string {
	if speed == 0 {
		return ""
	}
	return fmt.Sprintf("%gGT/s,x%d", speed, width)
}

// Listing has one line for each device, its name first.
func Listing(set *devices.Set) (text []byte) {
	for _, d := range Devices(set) {
		if d.Error != "" {
			text = fmt.Appendln(text, d.Name, "unusable:", d.Error)
			continue
		}
		f := fields{d.Name, "transport=" + string(d.Transport), "provider=" + d.Provider}
		for _, p := range d.Ports {
			f = append(f, fmt.Sprintf("port%d=%s addrs%[1]d=%[3]s", p.Port, p.State, devices.AddrsField(p.Addrs)))
			f.add(fmt.Sprintf("drops%d=%%s", p.Port), p.dropCounts())
		}
		for _, p := range d.Ports {
			var gids []string
			for _, gid := range p.GIDs {
				gids = append(gids, fmt.Sprint(gid.Index, "/", gid.Addr, "/", strings.ReplaceAll(gid.Type, " ", "")))
			}
			for _, field := range [][2]string{
				{"gbps", fmt.Sprint(p.Gbps)}, {"mtu", strconv.Itoa(p.MTU)}, {"lid", strconv.Itoa(p.LID)}, {"interface", p.Interface},
				{"gids", strings.Join(gids, ",")},
			} {
				f.add(fmt.Sprint(field[0], p.Port, "=%s"), field[1])
			}
		}
		f.add("firmware=%s", devices.Field(d.Firmware))
		f.add("pcie=%s", link(d.PCIe.Speed, d.PCIe.Width))
		f.addNode("numa=%s", d.NUMANode)
		text = fmt.Appendln(text, strings.Join(f, " "), "features="+cmp.Or(strings.Join(d.Features, ","), "-"))
	}
	return text
}

// LongListing has a block for each device, for people.
func LongListing(set *devices.Set) (text []byte) {
	for _, d := range Devices(set) {
		f := fields{}
		f.add("unusable: %s", d.Error)
		f.add("%s", string(d.Transport))
		if set.IsSoftware(d.Name) {
			f[len(f)-1] += " in software"
		}
		f.add("firmware %s", d.Firmware)
		f.add("GUID %s", d.GUID)
		f.add("PCIe %s", describePCIe(d.PCIe))
		f.addNode("NUMA node %s", d.NUMANode)
		text = fmt.Appendf(text, "%s: %s\n", d.Name, strings.Join(f, ", "))
		for _, p := range d.Ports {
			text = p.appendBlock(text)
		}
		if len(d.Features) > 0 {
			text = fmt.Appendf(text, "  features: %s\n", strings.Join(d.Features, " "))
		}
	}
	return append(text, '\n')
}

func describePCIe(p sysfs.PCIe) string {
	now, most := link(p.Speed, p.Width), link(p.MaxSpeed, p.MaxWidth)
	text := strings.TrimSpace(p.Address + " " + now)
	if now != "" && most != "" && now != most {
		text += " (it can do " + most + ")"
	}
	return strings.ReplaceAll(text, "GT/s,", " GT/s ")
}

func (p Port) appendBlock(text []byte) []byte {
	f := fields{p.State}
	f.add("%s Gb/s", fmt.Sprint(p.Gbps))
	f.add("MTU %s", strconv.Itoa(p.MTU))
	f.add("LID %s", strconv.Itoa(p.LID))
	f.add("interface %s", p.Interface)
	f.add("addresses %s", strings.ReplaceAll(devices.AddrsField(p.Addrs), ",", " "))
	f.add("drops %s", strings.ReplaceAll(p.dropCounts(), ",", " "))
	text = fmt.Appendf(text, "  port %d: %s\n", p.Port, strings.Join(f, ", "))
	for _, gid := range p.GIDs {
		text = fmt.Appendln(text, strings.TrimRight(fmt.Sprintf("    GID %-2d %-28v %-7s %s", gid.Index, gid.Addr, gid.Type, gid.Interface), " "))
	}
	return text
}
