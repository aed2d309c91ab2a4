// Devices, their ports, and their asynchronous events.
#include "model.h"
#include <ifaddrs.h>

#undef ibv_query_port

struct context {
	struct ibv_context public;
	uint32_t index;
};

static struct ibv_device devices[MAX_DEVICES];

struct ibv_device *device_numbered(int number)
{
	struct ibv_device *device = &devices[number];
	device->node_type = is_iwarp() ? IBV_NODE_RNIC : IBV_NODE_CA;
	device->transport_type = profile.transport;
	memcpy(device->name, (char[]){ 'm', 'o', 'd', 'e', 'l', '0' + number }, 6);
	return device;
}

static int number_of(struct ibv_context *context) { return context->device - devices; }

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof *list);
	int found = 0;
	for (int n = 0; n < setting("MODELNIC_DEVICES", 1) && n < MAX_DEVICES; n++)
		if (!nic->devices[n].removed)
			list[found++] = device_numbered(n);
	if (count)
		*count = found;
	trace("list devices");
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

int ibv_get_device_index(struct ibv_device *device)
{
	return (device - devices) + MAX_DEVICES * nic->devices[device - devices].generation;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	uint32_t index = CLAIM(nic->contexts);
	if (!index)
		return fail_with(ENOMEM);
	struct context *context = MAKE(struct context, .index = index, .public = {
		.device = device, .num_comp_vectors = 4,
		.ops = {
			.poll_cq = poll_cq, .req_notify_cq = req_notify_cq,
			.post_send = post_send, .post_recv = post_recv, .post_srq_recv = post_srq_recv,
			.alloc_mw = profile.has_windows ? alloc_mw : NULL, .dealloc_mw = dealloc_mw,
		},
	});
	nic->contexts[index].device = device - devices;
	context->public.async_fd = open_mailbox(&nic->contexts[index].async);
	return &context->public;
}

int ibv_close_device(struct ibv_context *context)
{
	nic->contexts[((struct context *)context)->index].used = 0;
	return close(context->async_fd);
}

uint32_t async_mailbox(struct ibv_context *context) { return nic->contexts[((struct context *)context)->index].async; }

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	return read(context->async_fd, event, sizeof *event) < 0 ? -1 : 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	*attr = (struct ibv_device_attr){
		.fw_ver = "1.0", .node_guid = htobe64(1 + number_of(context)), .vendor_id = profile.vendor,
		.device_cap_flags = profile.flags, .phys_port_cnt = setting("MODELNIC_PORTS", 1), .atomic_cap = IBV_ATOMIC_HCA,
		.max_mr_size = ~0ul, .max_mr = MAX_OBJECTS, .max_qp = MAX_OBJECTS, .max_cq = MAX_OBJECTS, .max_cqe = MAX_CQ_DEPTH - 1,
		.max_qp_wr = profile.depth, .max_sge = profile.sges, .max_sge_rd = profile.read_sges,
		.max_qp_rd_atom = profile.reads, .max_qp_init_rd_atom = profile.reads,
	};
	if (profile.has_srq) {
		attr->max_srq = MAX_OBJECTS;
		attr->max_srq_wr = profile.depth - 1;
		attr->max_srq_sge = profile.sges - 1;
	}
	return 0;
}

static bool is_roce(void) { return profile.transport == IBV_TRANSPORT_IB && profile.link_layer == IBV_LINK_LAYER_ETHERNET; }

enum ibv_mtu active_mtu(void) { return __builtin_ctz(setting("MODELNIC_MTU", 4096)) - 7; }

// Port 1 runs at 4 × 25 Gb/s. Any others have no cable.
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
	bool up = port == 1 && !nic->devices[number_of(context)].down;
	struct ibv_port_attr attr = {
		.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN, .phys_state = up ? 5 : 3, .link_layer = profile.link_layer,
		.max_mtu = IBV_MTU_4096, .active_mtu = active_mtu(), .active_width = 2, .active_speed = 32,
		.gid_tbl_len = is_roce() ? 8 : 1, .pkey_tbl_len = 1, .max_msg_sz = profile.message_size,
		.lid = profile.link_layer == IBV_LINK_LAYER_INFINIBAND ? 1 + number_of(context) : 0,
	};
	memcpy(out, &attr, offsetof(struct ibv_port_attr, flags));
	return port >= 1 && port <= setting("MODELNIC_PORTS", 1) ? 0 : EINVAL;
}

// model_of gives the device whose interface this is, or -1.
static int model_of(const struct ifaddrs *entry)
{
	int number, end = 0;
	bool matches = sscanf(entry->ifa_name, "model%d%n", &number, &end) == 1 && !entry->ifa_name[end];
	return matches && entry->ifa_addr && !nic->devices[number].removed ? number : -1;
}

bool same_host(const struct sockaddr *a, const struct sockaddr *b)
{
	if (a->sa_family != b->sa_family)
		return false;
	if (a->sa_family == AF_INET)
		return ((struct sockaddr_in *)a)->sin_addr.s_addr == ((struct sockaddr_in *)b)->sin_addr.s_addr;
	return IN6_ARE_ADDR_EQUAL(&((struct sockaddr_in6 *)a)->sin6_addr, &((struct sockaddr_in6 *)b)->sin6_addr);
}

int device_with(const struct sockaddr *addr)
{
	struct ifaddrs *all;
	int found = -1;
	if (profile.transport == IBV_TRANSPORT_UNSPECIFIED || getifaddrs(&all))
		return -1;
	for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (model_of(entry) >= 0 && same_host(entry->ifa_addr, addr))
			found = model_of(entry);
	freeifaddrs(all);
	return found;
}

// On RoCE the link-local GID and that of the IPv4 address each come twice, once for each version.
static void gid_of(int device, int index, union ibv_gid *gid)
{
	struct ifaddrs *all;
	*gid = (union ibv_gid){};
	if (index < 2)
		*gid = (union ibv_gid){ .raw = { 0xfe, 0x80, [15] = 1 + device } };
	if (index / 2 != 1 || getifaddrs(&all))
		return;
	for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
		if (model_of(entry) == device && entry->ifa_addr->sa_family == AF_INET) {
			gid->raw[10] = gid->raw[11] = 0xff;
			memcpy(gid->raw + 12, &((struct sockaddr_in *)entry->ifa_addr)->sin_addr, 4);
		}
	}
	freeifaddrs(all);
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	gid_of(number_of(context), port == 1 || !is_roce() ? index : 4, gid);
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return MAKE(struct ibv_pd, .context = context, .handle = ++nic->serial); }

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	free(pd);
	return 0;
}
