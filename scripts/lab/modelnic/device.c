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

int port_of_context(struct ibv_context *context) { return port_of(number_of(context)); }

static int device_count(void) { return !in_cluster() ? setting("MODELNIC_DEVICES", 1) : this_node ? nic->nics : 0; }
static int port_count(void) { return in_cluster() ? 1 : setting("MODELNIC_PORTS", 1); }

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof *list);
	int found = 0;
	for (int n = 0; n < device_count() && n < MAX_DEVICES; n++)
		if (!nic->ports[port_of(n)].removed)
			list[found++] = device_numbered(n);
	if (count)
		*count = found;
	trace("list devices");
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

int ibv_get_device_index(struct ibv_device *device)
{
	return (device - devices) + MAX_DEVICES * nic->ports[port_of(device - devices)].generation;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	uint32_t index = claim(CONTEXTS);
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
	nic->contexts[index].port = port_of(device - devices);
	context->public.async_fd = open_mailbox(&nic->contexts[index].async);
	return &context->public;
}

int ibv_close_device(struct ibv_context *context)
{
	release(CONTEXTS, ((struct context *)context)->index);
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
		.fw_ver = "1.0", .node_guid = htobe64(guid_of(port_of_context(context))), .vendor_id = profile.vendor,
		.device_cap_flags = profile.flags, .phys_port_cnt = port_count(), .atomic_cap = IBV_ATOMIC_HCA,
		.max_mr_size = ~0ul, .max_mr = object_limit(), .max_qp = object_limit(), .max_cq = object_limit(),
		.max_cqe = MAX_CQ_DEPTH - 1,
		.max_qp_wr = profile.depth, .max_sge = profile.sges, .max_sge_rd = profile.read_sges,
		.max_qp_rd_atom = profile.reads, .max_qp_init_rd_atom = profile.reads, .max_pkeys = pkey_count(),
	};
	if (profile.has_srq) {
		attr->max_srq = object_limit();
		attr->max_srq_wr = profile.depth - 1;
		attr->max_srq_sge = profile.sges - 1;
	}
	return 0;
}

static bool is_roce(void) { return profile.transport == IBV_TRANSPORT_IB && profile.link_layer == IBV_LINK_LAYER_ETHERNET; }

// In the cluster an Ethernet port has the largest MTU that leaves room for the headers in its interface's MTU.
enum ibv_mtu active_mtu(int port)
{
	enum { ROCE_HEADERS = 96 };
	enum ibv_mtu mtu = __builtin_ctz(setting("MODELNIC_MTU", 4096)) - 7;
	if (in_cluster() && is_ethernet())
		for (int room = interface_of(port).mtu - ROCE_HEADERS; mtu > IBV_MTU_256 && 128 << mtu > room;)
			mtu--;
	return mtu;
}

// In the cluster a port has one lane of FDR10, which carries 10 Gb/s of data. The driver mlx5 calls 10 Gb/s Ethernet QDR.
static void describe_cluster_port(int port, struct ibv_port_attr *attr)
{
	enum { ONE_LANE = 1, QDR = 4, FDR10 = 8, POLLING = 2, DISABLED = 3, LINK_UP = 5 };
	attr->state = refresh_port(port);
	attr->phys_state = attr->state != IBV_PORT_DOWN ? LINK_UP : is_ethernet() ? DISABLED : POLLING;
	attr->active_width = ONE_LANE;
	attr->active_speed = strcmp(profile.name, "mlx5") == 0 ? QDR : FDR10;
	attr->flags = nic->ports[port].needs_grh || is_roce() ? IBV_QPF_GRH_REQUIRED : 0;
	if (profile.link_layer == IBV_LINK_LAYER_INFINIBAND) {
		bool is_managed = attr->state != IBV_PORT_INIT;
		attr->lid = is_managed ? port : 0xffff;
		attr->sm_lid = is_managed;
	}
}

// On a single host port 1 runs at 4 × 25 Gb/s, and any other ports have no cable.
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
	bool up = port == 1 && !nic->ports[port_of_context(context)].down;
	struct ibv_port_attr attr = {
		.state = up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN, .phys_state = up ? 5 : 3, .link_layer = profile.link_layer,
		.max_mtu = IBV_MTU_4096, .active_mtu = active_mtu(port_of_context(context)), .active_width = 2, .active_speed = 32,
		.gid_tbl_len = is_roce() ? MAX_GIDS : 1, .pkey_tbl_len = pkey_count(), .max_msg_sz = profile.message_size,
		.lid = profile.link_layer == IBV_LINK_LAYER_INFINIBAND ? 1 + number_of(context) : 0,
	};
	if (in_cluster())
		describe_cluster_port(port_of_context(context), &attr);
	memcpy(out, &attr, offsetof(struct ibv_port_attr, port_cap_flags2)); // The old structure ends with the field flags.
	return port >= 1 && port <= port_count() ? 0 : EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	if (index < 0 || index >= pkey_count()) {
		errno = EINVAL;
		return -1;
	}
	*pkey = htobe16(pkey_of(port_of_context(context), index));
	return 0;
}

// model_of gives the device whose interface this is, or -1.
static int model_of(const struct ifaddrs *entry)
{
	int number, end = 0;
	bool matches = sscanf(entry->ifa_name, "model%d%n", &number, &end) == 1 && !entry->ifa_name[end];
	return matches && entry->ifa_addr && !nic->ports[port_of(number)].removed ? number : -1;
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

// gid_at gives a GID of a port in the cluster. On RoCE the default GID and each address come twice, once for each version.
struct in6_addr gid_at(int port, int index)
{
	struct in6_addr addresses[MAX_GIDS / 2 - 1];
	if (index == 0 || (index == 1 && is_roce()))
		return default_gid(port);
	bool exists = is_roce() && index > 0 && index / 2 <= addresses_of(port, addresses, MAX_GIDS / 2 - 1);
	return exists ? addresses[index / 2 - 1] : in6addr_any;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	if (in_cluster())
		memcpy(gid, gid_at(port_of_context(context), index).s6_addr, sizeof *gid);
	else
		gid_of(number_of(context), port == 1 || !is_roce() ? index : 4, gid);
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return MAKE(struct ibv_pd, .context = context, .handle = ++nic->serial); }

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	free(pd);
	return 0;
}
