// The habits are those of the drivers in Linux 6.1 and rdma-core. Limits that firmware sets are typical ones.
#include "model.h"

struct profile profile;

enum { EXTENSIONS = IBV_DEVICE_MEM_MGT_EXTENSIONS, WINDOWS = IBV_DEVICE_MEM_WINDOW, TYPE_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2B };

static const struct profile profiles[] = {
	{
		// The default is InfiniBand, with a ConnectX's limits and few of its abilities.
		.name = "", .transport = IBV_TRANSPORT_IB, .link_layer = IBV_LINK_LAYER_INFINIBAND,
		.depth = 32768, .sges = 30, .read_sges = 30, .inline_data = 828, .reads = 16, .message_size = 1 << 30,
		.counts_blocks = true,
	},
	{
		.name = "mlx5", .transport = IBV_TRANSPORT_IB, .link_layer = IBV_LINK_LAYER_ETHERNET,
		.vendor = 0x02c9, .flags = EXTENSIONS | WINDOWS | TYPE_2,
		.depth = 32768, .sges = 30, .read_sges = 30, .inline_data = 828, .reads = 16, .message_size = 1 << 30,
		.counts_blocks = true, .has_windows = true, .has_srq = true, .sends_invalidate = true,
	},
	{
		// The kernel claims windows that the library lacks.
		.name = "bnxt_re", .transport = IBV_TRANSPORT_IB, .link_layer = IBV_LINK_LAYER_ETHERNET,
		.vendor = 0x14e4, .flags = EXTENSIONS | WINDOWS | TYPE_2,
		.depth = 32767, .sges = 6, .read_sges = 6, .inline_data = 96, .reads = 126, .message_size = 1 << 30,
		.has_srq = true, .sends_invalidate = true, .negates_errno = true,
	},
	{
		// The library has windows that the kernel does not claim.
		.name = "irdma", .transport = IBV_TRANSPORT_IWARP, .link_layer = IBV_LINK_LAYER_ETHERNET,
		.vendor = 0x8086, .flags = EXTENSIONS | WINDOWS,
		.depth = 4063, .sges = 13, .read_sges = 13, .inline_data = 101, .reads = 127, .message_size = 0x7fffffff,
		.has_windows = true, .sends_invalidate = true, .hides_read_depths = true, .resets_on_error = true,
	},
	{
		.name = "cxgb4", .transport = IBV_TRANSPORT_IWARP, .link_layer = IBV_LINK_LAYER_ETHERNET,
		.vendor = 0x1425, .flags = EXTENSIONS | WINDOWS,
		.depth = 8192, .sges = 4, .read_sges = 1, .inline_data = 256, .reads = 32, .message_size = 0xffffffff,
		.sends_invalidate = true, .negates_errno = true, .refuses_after_close = true,
	},
	{
		// It has no reliable connections, and no connection manager.
		.name = "efa", .transport = IBV_TRANSPORT_UNSPECIFIED, .link_layer = IBV_LINK_LAYER_UNSPECIFIED,
		.vendor = 0x1d0f, .depth = 4096, .sges = 2, .read_sges = 1, .inline_data = 32, .message_size = 8928,
	},
};

__attribute__((constructor)) static void choose_profile(void)
{
	const char *name = getenv("MODELNIC_PROFILE") ?: "";
	for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
		if (strcmp(profiles[i].name, name) == 0)
			profile = profiles[i];
	if (!profile.name) {
		fprintf(stderr, "modelnic: there is no profile %s\n", name);
		_exit(2);
	}
}
