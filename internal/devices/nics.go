package devices

// This file recognises RDMA-capable NICs by their hardware, whether or not the kernel has an RDMA device for them.

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/sysfs"
)

// A NIC is an RDMA-capable network adapter.
type NIC struct {
	// Name is its first network interface, or else its PCI address.
	Name       string
	Interfaces []string
	// Modules are the kernel modules that must still be loaded to give it an RDMA device.
	Modules []string
	// HasDevice says that the kernel has its RDMA device. IsSpare says that it is a virtual function to which no driver is bound.
	HasDevice, IsSpare bool `json:",omitempty"`
	// IsAlwaysRDMA says that a healthy host always has its RDMA device. Other NICs are often used only for Ethernet.
	IsAlwaysRDMA bool `json:",omitempty"`
}

// A family is the NICs that share their drivers.
type family struct {
	// driver binds to the PCI function, and rdmaModule adds the RDMA device. Some families have one module for both.
	driver, rdmaModule string
	vendor             uint16
	// devices lists the PCI device IDs in hex, with a hyphen for a range.
	devices string
	// isMixed says that the driver also serves NICs that have no RDMA, so only the IDs can tell.
	isMixed bool
}

// families has the NICs of every vendor that has an RDMA driver in Linux.
func families() []family {
	return []family{
		{driver: "mlx5_core", rdmaModule: "mlx5_ib", vendor: 0x15b3, devices: "1011-10ff 2101 a2d2-a2d3 a2d6 a2dc a2df"},
		{driver: "mlx4_core", rdmaModule: "mlx4_ib", vendor: 0x15b3, devices: "1002-1010 6340-6372 6732-676e"},
		{driver: "ib_mthca", rdmaModule: "ib_mthca", vendor: 0x15b3, devices: "5a44 5e8c 6274 6278 6282"},
		{driver: "bnxt_en", rdmaModule: "bnxt_re", vendor: 0x14e4,
			devices: "1604-1609 1614 16bd 16c0-16c5 16c8-16d9 16dc 16de-16df 16e1-16f1 1750-1752 1760-1763 1800-1819 d800-d804"},
		{driver: "bng_en", rdmaModule: "bng_re", vendor: 0x14e4, devices: "1780"},
		{driver: "ice", rdmaModule: "irdma", vendor: 0x8086,
			devices: "1248-124f 1256 1261-1267 12d1-12de 151d 1591-1593 1599-159b 1888 188a-189a"},
		{driver: "i40e", rdmaModule: "irdma", vendor: 0x8086, devices: "0dda 37ce-37d3", isMixed: true},
		{driver: "idpf", rdmaModule: "irdma", vendor: 0x8086, devices: "1452 145c"},
		{driver: "hfi1", rdmaModule: "hfi1", vendor: 0x8086, devices: "24f0-24f1"},
		{driver: "cxgb4", rdmaModule: "iw_cxgb4", vendor: 0x1425, devices: "4400-44ff 5400-54ff 6400-64ff 7400-74ff"},
		{driver: "qede", rdmaModule: "qedr", vendor: 0x1077, devices: "1634 1636 1644 1654 1656 1666 8070"},
		{driver: "ib_qib", rdmaModule: "ib_qib", vendor: 0x1077, devices: "7220 7322"},
		{driver: "be2net", rdmaModule: "ocrdma", vendor: 0x10df, devices: "0720 0728", isMixed: true},
		{driver: "hns3", rdmaModule: "hns-roce-hw-v2", vendor: 0x19e5, devices: "a222-a228 a22f", isMixed: true},
		{driver: "ionic", rdmaModule: "ionic_rdma", vendor: 0x1dd8, devices: "1002-1003"},
		{driver: "mana", rdmaModule: "mana_ib", vendor: 0x1414, devices: "00b9-00ba"},
		{driver: "enic", rdmaModule: "usnic_verbs", vendor: 0x1137, devices: "00cf", isMixed: true},
		{driver: "efa", rdmaModule: "efa", vendor: 0x1d0f, devices: "efa0-efaf"},
		{driver: "erdma", rdmaModule: "erdma", vendor: 0x1ded, devices: "107f"},
		{driver: "vmw_pvrdma", rdmaModule: "vmw_pvrdma", vendor: 0x15ad, devices: "0820"},
	}
}

// isAlwaysRDMA is true of ConnectX, and of the NICs that have no other driver than their RDMA driver.
func (f family) isAlwaysRDMA() bool {
	return strings.HasPrefix(f.driver, "mlx") || f.driver == f.rdmaModule
}

func (f family) hasID(function sysfs.Function) bool {
	if function.Vendor != f.vendor {
		return false
	}
	for span := range strings.FieldsSeq(f.devices) {
		from, to, _ := strings.Cut(span, "-")
		first, _ := strconv.ParseUint(from, 16, 16) // The table's test checks its numbers.
		last, _ := strconv.ParseUint(cmp.Or(to, from), 16, 16)
		if id := uint64(function.Device); first <= id && id <= last {
			return true
		}
	}
	return false
}

// has goes by the driver too, so that it recognises a model that is newer than the table.
func (f family) has(function sysfs.Function) bool {
	return f.hasID(function) || function.Driver == f.driver && (!f.isMixed || function.Device == 0)
}

// FindNICs lists the RDMA-capable NICs in the sysfs that is mounted at root.
// It leaves out a function that has been handed to a virtual machine.
func FindNICs(root string) (nics []NIC) {
	known := families()
	for _, function := range sysfs.Functions(root) {
		i := slices.IndexFunc(known, func(f family) bool { return f.has(function) })
		if i < 0 || strings.Contains(function.Driver, "vfio") || function.Driver == "pci-stub" {
			continue
		}
		nic := NIC{Name: cmp.Or(cmp.Or(function.Interfaces...), function.Address), Interfaces: function.Interfaces}
		nic.HasDevice, nic.IsSpare = function.HasRDMA, function.IsVirtual && function.Driver == ""
		nic.IsAlwaysRDMA = known[i].isAlwaysRDMA()
		nic.Modules = []string{known[i].rdmaModule}
		if function.Driver == "" {
			nic.Modules = slices.Compact([]string{known[i].driver, known[i].rdmaModule})
		}
		nics = append(nics, nic)
	}
	return nics
}

// describeNICs names the first NIC and counts the others, since a host may have hundreds of virtual functions.
func describeNICs(nics []NIC) string {
	if len(nics) == 1 {
		return "the NIC " + nics[0].Name
	}
	return fmt.Sprintf("the NIC %s or the %d others", nics[0].Name, len(nics)-1)
}

// ModulesFor lists the kernel modules that the NICs need before a program can use them.
func ModulesFor(nics []NIC) (modules []string) {
	for _, nic := range nics {
		for _, module := range nic.Modules {
			if !slices.Contains(modules, module) {
				modules = append(modules, module)
			}
		}
	}
	return append(modules, "ib_uverbs", "rdma_ucm")
}
