//go:build ibverbs

package ibverbs

// librdmacm 44 sorts its devices by the difference of their addresses, cut to 32 bits. glibc gives
// threads arenas that lie further apart than that. The library then drops a device that is still
// there when another comes or goes, and with none left it deadlocks. One arena keeps them close.
// The limit must be set before Go's runtime starts its threads.

/*
#include <malloc.h>

__attribute__((constructor)) static void krp_use_one_arena(void)
{
#ifdef M_ARENA_MAX
	mallopt(M_ARENA_MAX, 1);
#endif
}
*/
import "C"
