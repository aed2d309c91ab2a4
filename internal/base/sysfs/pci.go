package sysfs

import (
	"os"
	"path/filepath"
	"strconv"
)

// A Function is a PCI function, or the hardware behind a network interface.
type Function struct {
	// Address is its PCI address, or "" if it was found only through an interface.
	Address string
	// Vendor and Device are its PCI IDs, or 0 if sysfs does not show them.
	Vendor, Device uint16
	// Driver is the name of the driver that is bound to it, or "".
	Driver string
	// Interfaces are its network interfaces in this network namespace.
	Interfaces []string
	// HasRDMA says that the kernel has an RDMA device for it, in any network namespace.
	HasRDMA bool
	// IsVirtual says that it is a virtual function of another function of this host.
	IsVirtual bool
}

// Functions lists the host's PCI functions, and any other hardware that has a network interface.
// root is where sysfs is mounted.
func Functions(root string) []Function {
	var functions []Function
	indexOf := make(map[string]int)
	find := func(link string) *Function {
		folder, err := filepath.EvalSymlinks(link)
		if err != nil {
			return nil
		}
		if _, isKnown := indexOf[folder]; !isKnown {
			indexOf[folder] = len(functions)
			functions = append(functions, Function{
				Vendor: readID(folder + "/vendor"), Device: readID(folder + "/device"), Driver: driverAt(folder),
				HasRDMA: exists(folder + "/infiniband"), IsVirtual: exists(folder + "/physfn"),
			})
		}
		return &functions[indexOf[folder]]
	}
	slots, _ := os.ReadDir(root + "/bus/pci/devices") // A machine need not have a PCI bus.
	for _, slot := range slots {
		if f := find(root + "/bus/pci/devices/" + slot.Name()); f != nil {
			f.Address = slot.Name()
		}
	}
	netdevs, _ := os.ReadDir(root + "/class/net")
	for _, netdev := range netdevs {
		if f := find(root + "/class/net/" + netdev.Name() + "/device"); f != nil {
			f.Interfaces = append(f.Interfaces, netdev.Name())
		}
	}
	return functions
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func readID(path string) uint16 {
	id, _ := strconv.ParseUint(read(path), 0, 16)
	return uint16(id)
}

func driverAt(folder string) string {
	target, err := os.Readlink(folder + "/driver")
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}
