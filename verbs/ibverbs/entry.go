package ibverbs

import (
	"github.com/krpingd/krpingd/verbs"
)

// An Entry is one of the kernel's devices. It has either a Device, or the reason why not.
type Entry struct {
	Name   string
	Device verbs.Device
	Err    error
}
