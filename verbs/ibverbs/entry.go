package ibverbs

import (
	"os"

	"github.com/krpingd/krpingd/verbs"
)

// An Entry is one of the kernel's devices. It has either a Device, or the reason why not.
type Entry struct {
	Name   string
	Device verbs.Device
	Err    error
}

// kernelDevices returns the names of the devices, whether or not user space can reach them.
func kernelDevices() []string {
	entries, _ := os.ReadDir("/sys/class/infiniband") // absent until a driver loads
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}
