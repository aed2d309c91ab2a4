package tree

import (
	"fmt"
	"runtime"
	"runtime/pprof"
	"strings"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// usage is for finding leaks: the goroutines, the descriptors, and the bytes of the heap that are in use.
func usage() []byte {
	runtime.GC()
	runtime.GC() // a pool keeps its buffers through one
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return fmt.Appendln(nil, goroutines(), len(osutil.OpenDescriptors()), memory.HeapAlloc)
}

// goroutines leaves out go-fuse's idle readers, whose number varies from one request to the next.
func goroutines() (count int) {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 2) // a Builder cannot fail
	for stack := range strings.SplitSeq(stacks.String(), "\n\n") {
		// The first reader runs in Serve, and waits there for the others once it has retired.
		retired := strings.Contains(stack, "fuse.(*Server).Serve(") && !strings.Contains(stack, ").loop(")
		if !retired && !strings.Contains(stack, ").readRequest(") {
			count++
		}
	}
	return count
}
