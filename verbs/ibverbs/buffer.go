//go:build ibverbs

package ibverbs

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A buffer is outside Go's heap, on pages of its own, since a device pins whole pages.
type buffer struct {
	seal.Provider
	bytes []byte
	usage provider.Usage
}

func (*device) Alloc(size int) (verbs.Buffer, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %d bytes: %w", size, err)
	}
	return &buffer{bytes: bytes}, nil
}

func (b *buffer) Bytes() []byte { return b.bytes }

func (b *buffer) Close() error {
	if err := b.usage.Close("buffer"); err != nil {
		return err
	}
	return unix.Munmap(b.bytes)
}
