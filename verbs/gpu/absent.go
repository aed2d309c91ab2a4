//go:build !ibverbs

package gpu

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

var errNotBuilt = errno.New(unix.ENODEV, "this build of krpingd cannot use a GPU: use a release, or a build with -tags ibverbs")

func list(Library) ([]verbs.GPUInfo, error) { return nil, errNotBuilt }

func open(verbs.GPUInfo) (verbs.GPU, error) { return nil, errNotBuilt }
