//go:build ibverbs

package ibverbs

// #cgo LDFLAGS: -ldl
// #include "glue.h"
import "C"

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

var errNoLibrary = errors.New("rdma-core cannot be loaded")

// loadLibrary must succeed before any function of rdma-core is called. A host with no RDMA device never calls it.
var loadLibrary = sync.OnceValue(func() error {
	prepareProcess()
	if failure := C.krp_load_library(); failure != nil {
		return fmt.Errorf("%w (%s): install libibverbs1, librdmacm1 and ibverbs-providers or, on RPM systems, libibverbs and librdmacm",
			errNoLibrary, C.GoString(failure))
	}
	return nil
})

// checkConnectionManager returns an error if librdmacm is too old to connect a QP that it does not own.
func checkConnectionManager() error {
	library := &C.krp_library
	if library.rdma_establish_pointer == nil || library.rdma_init_qp_attr_pointer == nil {
		return errno.New(unix.EOPNOTSUPP, "connecting through the connection manager needs rdma-core 23 or later, and this librdmacm is older")
	}
	return nil
}
