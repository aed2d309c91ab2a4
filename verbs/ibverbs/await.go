//go:build ibverbs

package ibverbs

import (
	"context"
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

// looksPerTurn keeps the clock and the contexts, which each turn reads, from delaying the answer.
const looksPerTurn = 1024

func (q *qp) AwaitByte(ctx context.Context, wait verbs.ByteWait) error {
	// Go has no atomic byte, so this loads the word around it, which is on the same page.
	offset := uintptr(unsafe.Pointer(wait.At)) % 4
	word := (*uint32)(unsafe.Add(unsafe.Pointer(wait.At), -int(offset)))
	return spin.Until(ctx, wait.NeverSleep, q.Err, func() (reached, moved bool) {
		for range looksPerTurn {
			var bytes [4]byte
			binary.NativeEndian.PutUint32(bytes[:], atomic.LoadUint32(word))
			if bytes[offset] == wait.Want {
				return true, false
			}
		}
		return false, false
	})
}
