//go:build ibverbs

package ibverbs

// What the whole process needs for kernel devices.

/*
#include <malloc.h>
#include <stdlib.h>

// This runs before Go's runtime starts its threads.
__attribute__((constructor)) static void krp_prepare_process(void)
{
	// librdmacm 44 sorts its devices by the difference of their addresses, cut to 32 bits. glibc gives
	// threads arenas that lie further apart than that. The library then drops a device that is still
	// there when another comes or goes, and with none left it deadlocks. One arena keeps them close.
#ifdef M_ARENA_MAX
	mallopt(M_ARENA_MAX, 1);
#endif
}

// libibverbs reads this as it first lists the devices. Without it the rings of a removed device are never freed.
static void krp_free_after_removal(void) { setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0); }
*/
import "C"

import (
	"golang.org/x/sys/unix"
)

// prepareProcess comes before libibverbs is loaded.
func prepareProcess() {
	C.krp_free_after_removal()
	// Buffers and rings are locked, and the soft limit is often far below the hard one.
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		limit.Cur = limit.Max
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit) // or else a registration's error names the limit
	}
}
