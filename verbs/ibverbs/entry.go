package ibverbs

import (
	"github.com/krpingd/krpingd/verbs"
)

// An Entry is one of the kernel's devices. It has either a Device, or the reason why not.
type Entry struct {
	Name   string
	Device verbs.Device
	Err    error
	// Obstacle is the kind of Err, from which a caller can tell what would help.
	Obstacle Obstacle
}

// An Obstacle is a kind of reason why a kernel device cannot be used.
type Obstacle string

// The obstacles. Any other reason has the empty Obstacle.
const (
	NotBuilt      Obstacle = "not_built"      // The program was built without the tag ibverbs.
	NoLibrary     Obstacle = "no_library"     // The host lacks libibverbs or librdmacm.
	NoConnections Obstacle = "no_connections" // The device has no reliable connections.
	NoModules     Obstacle = "no_modules"     // The kernel modules for user space are not loaded.
	NotGranted    Obstacle = "not_granted"    // The device's own file is missing, as in a container that was given other devices.
	KernelOnly    Obstacle = "kernel_only"    // The device has no file at all, as the management device of a multi-plane NIC has none.
	NoPermission  Obstacle = "no_permission"  // The user may not open the device's files.
	NoProvider    Obstacle = "no_provider"    // libibverbs does not list the device.
)
