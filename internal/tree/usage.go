package tree

import (
	"fmt"
	"runtime"

	"github.com/krpingd/krpingd/internal/descriptors"
)

// usage is for finding leaks: the goroutines, the descriptors, and the bytes of the heap that are in use.
func usage() []byte {
	runtime.GC()
	runtime.GC() // a pool keeps its buffers through one
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return fmt.Appendln(nil, runtime.NumGoroutine(), len(descriptors.Open()), memory.HeapAlloc)
}
