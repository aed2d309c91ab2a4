// librdmacm, for QPs that the caller owns. On a single host a port number finds a listener.
// In the cluster, cm_cluster.c finds the route and carries the messages.
#include "cm.h"

// On InfiniBand and RoCE, private data arrives padded to these sizes.
enum { REQUEST_DATA = 56, ACCEPT_DATA = 196, REJECT_DATA = 148 };

static size_t size_of(const struct sockaddr *addr)
{
	return addr->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
}

static uint32_t binding_key(int node, struct rdma_cm_id *id, const struct sockaddr *addr, uint16_t port)
{
	return node << 18 | (id->ps == RDMA_PS_UDP) << 17 | (addr->sa_family == AF_INET6) << 16 | port;
}

// next_binding gives the first binding after an index that has the key and a living owner, or 0.
static uint32_t next_binding(uint32_t key, uint32_t index)
{
	while (++index < MAX_OBJECTS)
		if (nic->binding_keys[index] == key && is_alive(nic->owners[BINDINGS][index]))
			return index;
	return 0;
}

bool is_wildcard(const struct sockaddr *addr)
{
	if (addr->sa_family == AF_INET6)
		return IN6_IS_ADDR_UNSPECIFIED(&((struct sockaddr_in6 *)addr)->sin6_addr);
	return ((struct sockaddr_in *)addr)->sin_addr.s_addr == INADDR_ANY;
}

static void attach(struct rdma_cm_id *id, int device)
{
	static struct ibv_context contexts[MAX_DEVICES]; // which serve only to name the device
	contexts[device].device = device_numbered(device);
	id->verbs = &contexts[device];
	id->port_num = 1;
	inner(id)->device = device;
}

int tell_self(struct rdma_cm_id *id, enum rdma_cm_event_type kind, int status)
{
	struct cm_message message = { .event = { .id = id, .event = kind, .status = status } };
	post(mailbox_of(id), &message, sizeof message);
	return 0;
}

static int tell_peer(struct rdma_cm_id *id, enum rdma_cm_event_type kind, int status, const struct rdma_conn_param *param, int room)
{
	struct cm_message message = {
		.event = { .id = inner(id)->peer.id, .event = kind, .status = status },
		.from = {
			.mailbox = mailbox_of(id), .id = id, .addr = id->route.addr.src_storage, .tos = inner(id)->tos,
			.port = inner(id)->path.port, .path = inner(id)->path, .mtu = active_mtu(inner(id)->path.port),
		},
		.to = id->route.addr.dst_storage,
	};
	if (param) {
		room = is_iwarp() ? param->private_data_len : room;
		if (param->private_data_len > room || param->initiator_depth > profile.reads || param->responder_resources > profile.reads)
			return refuse(EINVAL);
		message.from.qp = param->qp_num;
		message.event.param.conn = (struct rdma_conn_param){
			.private_data_len = room, .qp_num = param->qp_num,
			.responder_resources = param->initiator_depth, .initiator_depth = param->responder_resources,
		};
		memcpy(message.data, param->private_data, param->private_data_len);
	}
	if (in_cluster())
		send_in_cluster(id, &message);
	else
		post(inner(id)->peer.mailbox, &message, sizeof message);
	return 0;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct channel *channel = calloc(1, sizeof *channel);
	channel->public.fd = open_mailbox(&channel->mailbox);
	return &channel->public;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel) { close(channel->fd); }

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context, enum rdma_port_space space)
{
	struct rdma_cm_id public = { .channel = channel, .context = context, .ps = space, .qp_type = IBV_QPT_RC };
	*id = &MAKE(struct id, .device = -1, .public = public)->public;
	return 0;
}

// set_connected also records whom the lab must tell if this process is killed.
static void set_connected(struct id *id, bool connected)
{
	id->connected = connected;
	if (in_cluster() && nic->owners[QPS][id->qp] == this_process) {
		nic->qps[id->qp].peer_mailbox = id->peer.mailbox;
		nic->qps[id->qp].peer_id = connected ? id->peer.id : NULL;
	}
}

// take_request makes the id of a connect request.
static void take_request(struct cm_message *message)
{
	struct rdma_cm_event *event = &message->event;
	event->listen_id = event->id;
	rdma_create_id(event->listen_id->channel, &event->id, event->listen_id->context, event->listen_id->ps);
	event->id->route.addr.src_storage = message->to;
	event->id->route.addr.dst_storage = message->from.addr;
	int device = in_cluster() ? message->back.port % MAX_DEVICES : device_with(&event->id->route.addr.src_addr);
	attach(event->id, device < 0 ? 0 : device);
	struct id *child = inner(event->id);
	child->path = message->back;
	child->passive = child->unanswered = true;
	child->tos = is_iwarp() ? inner(event->listen_id)->tos : message->from.tos;
	if (profile.hides_read_depths) {
		event->param.conn.responder_resources = 0;
		event->param.conn.initiator_depth = profile.reads;
	}
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out)
{
	struct cm_message *message = malloc(sizeof *message);
	struct rdma_cm_event *event = &message->event;
	for (bool wanted = false; !wanted;) {
		if (read(channel->fd, message, sizeof *message) < 0) {
			free(message);
			return -1;
		}
		wanted = !inner(event->id)->destroyed;
		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
			take_request(message);
		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST || event->event == RDMA_CM_EVENT_CONNECT_RESPONSE) {
			inner(event->id)->peer = message->from;
			inner(event->id)->ird = event->param.conn.responder_resources;
			inner(event->id)->ord = event->param.conn.initiator_depth;
			if (!wanted) { // the kernel answers for an id that has gone
				inner(event->id)->unanswered = true;
				rdma_destroy_id(event->id);
			}
		}
	}
	struct id *id = inner(event->id);
	if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE && event->id->ps == RDMA_PS_UDP) {
		event->event = RDMA_CM_EVENT_ESTABLISHED;
		event->param.ud = (struct rdma_ud_param){ .ah_attr.port_num = 1, .qp_num = message->from.qp, .qkey = RDMA_UDP_QKEY };
		if (in_cluster())
			event->param.ud.ah_attr = route_of(event->id);
	}
	if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE && is_iwarp()) {
		event->event = RDMA_CM_EVENT_ESTABLISHED;
		set_connected(id, true);
	}
	if (event->event == RDMA_CM_EVENT_DISCONNECTED && is_iwarp()) {
		set_connected(id, false);
		if (nic->qps[id->qp].connection_open)
			fail_qp(id->qp);
		nic->qps[id->qp].connection_open = false;
	}
	if (event->param.conn.private_data_len)
		event->param.conn.private_data = message->data;
	*out = event;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	free(event);
	return 0;
}

// In the cluster two ids can have the same port number if their addresses differ, as in Linux.
static bool is_taken(uint32_t key, const struct sockaddr *addr)
{
	for (uint32_t index = 0; (index = next_binding(key, index));) {
		const struct sockaddr *other = (struct sockaddr *)&nic->bindings[index].addr;
		if (!in_cluster() || is_wildcard(addr) || is_wildcard(other) || same_host(addr, other))
			return true;
	}
	return false;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	uint16_t wanted = port_in(addr), port;
	int device = is_wildcard(addr) ? -1 : device_with(addr);
	if (device < 0 && !is_wildcard(addr))
		return refuse(ENODEV);
	uint32_t index = claim(BINDINGS), key;
	if (!index)
		return refuse(ENOMEM);
	nic->bindings[index] = (struct binding){ .mailbox = mailbox_of(id), .node = this_node, .device = device };
	memcpy(&nic->bindings[index].addr, addr, size_of(addr));
	lock(&nic->bindings_lock);
	bool taken;
	do {
		port = wanted ?: 32768 + nic->serial++ % 28000;
		key = binding_key(this_node, id, addr, port);
		taken = is_taken(key, addr);
	} while (taken && !wanted);
	nic->binding_keys[index] = taken ? 0 : key;
	unlock(&nic->bindings_lock);
	if (taken) {
		release(BINDINGS, index);
		return refuse(EADDRINUSE);
	}
	memcpy(&id->route.addr.src_storage, addr, size_of(addr));
	id->route.addr.src_sin.sin_port = htons(port);
	inner(id)->binding = index;
	if (device >= 0)
		attach(id, device);
	return 0;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	nic->bindings[inner(id)->binding].listener = id;
	return 0;
}

// On a single host with no source, the route to an address of this machine leaves from that address.
int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *remote, int millis)
{
	struct sockaddr_in6 local;
	memcpy(&id->route.addr.dst_storage, remote, size_of(remote));
	if (in_cluster())
		return resolve_in_cluster(id, source, millis);
	memcpy(&local, source && !is_wildcard(source) ? source : remote, size_of(remote));
	local.sin6_port = 0;
	return rdma_bind_addr(id, (struct sockaddr *)&local) ?: tell_self(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

int rdma_resolve_route(struct rdma_cm_id *id, int millis) { return tell_self(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0); }

int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t size)
{
	if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_TOS) {
		inner(id)->tos = *(uint8_t *)value;
		trace("set tos=%d", inner(id)->tos);
	}
	return 0;
}

// A listener hears only the device that it was bound to, even if its address has moved.
// An address that this host lacks may belong to a host in another network namespace.
static bool hears(const struct binding *binding, const struct sockaddr *remote, int port)
{
	bool has_address = same_host((struct sockaddr *)&binding->addr, remote);
	if (in_cluster())
		return binding->device < 0 || (binding->device == port % MAX_DEVICES && has_address);
	int device = device_with(remote);
	return binding->device < 0 || (device < 0 ? has_address : binding->device == device);
}

bool find_listener(struct rdma_cm_id *id, int port)
{
	struct sockaddr *remote = &id->route.addr.dst_addr;
	for (uint32_t index = 0; (index = next_binding(binding_key(port / MAX_DEVICES, id, remote, port_in(remote)), index));) {
		struct binding binding = nic->bindings[index];
		if (binding.listener && hears(&binding, remote, port)) {
			inner(id)->peer = (struct cm_end){ .mailbox = binding.mailbox, .id = binding.listener, .port = port };
			return true;
		}
	}
	return false;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	inner(id)->qp = param->qp_num;
	if (in_cluster())
		set_flow(id);
	else if (!find_listener(id, 0))
		return tell_self(id, RDMA_CM_EVENT_REJECTED, refusal_status(REASON_NO_LISTENER));
	return tell_peer(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0, param, REQUEST_DATA);
}

// Linux hashes the two ports of a RoCEv2 connection into the flow label of its request, and both ends use that label.
uint32_t flow_label_of(struct rdma_cm_id *id)
{
	uint32_t own = port_in(&id->route.addr.src_addr), peer = port_in(&id->route.addr.dst_addr);
	return (inner(id)->passive ? 31 * peer + own : 31 * own + peer) & IB_GRH_FLOWLABEL_MASK;
}

int rdma_init_qp_attr(struct rdma_cm_id *public, struct ibv_qp_attr *attr, int *mask)
{
	struct id *id = inner(public);
	*mask = attr->qp_state == IBV_QPS_RTS && is_iwarp() ? 0 : IBV_QP_STATE;
	if (is_iwarp())
		return 0;
	if (attr->qp_state == IBV_QPS_INIT) {
		*mask |= IBV_QP_PKEY_INDEX;
		attr->pkey_index = id->path.pkey_index;
	} else if (attr->qp_state == IBV_QPS_RTR) {
		*mask |= IBV_QP_DEST_QPN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_PATH_MTU | IBV_QP_AV;
		attr->dest_qp_num = id->peer.qp;
		attr->max_dest_rd_atomic = id->ird;
		attr->path_mtu = id->passive ? id->peer.mtu : active_mtu(id->path.port);
		attr->ah_attr = (struct ibv_ah_attr){ .is_global = profile.link_layer == IBV_LINK_LAYER_ETHERNET, .port_num = 1 };
		if (in_cluster())
			attr->ah_attr = route_of(public);
		else if (attr->ah_attr.is_global)
			attr->ah_attr.grh = (struct ibv_global_route){
				.sgid_index = 3, .traffic_class = id->tos, .flow_label = flow_label_of(public),
			};
	} else if (attr->qp_state == IBV_QPS_RTS) {
		// Linux's cm_init_qp_rts_attr also sets the retry count here.
		*mask |= IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT;
		attr->retry_cnt = 7;
		attr->max_rd_atomic = id->ord;
	}
	return 0;
}

// On iWARP the connection manager itself readies a QP.
static void open_connection(uint32_t qp, uint32_t peer, const struct path *path)
{
	if (in_cluster())
		nic->qps[qp].path = *path;
	nic->qps[qp].peer = peer;
	nic->qps[qp].connection_open = true;
	if (nic->qps[qp].state != IBV_QPS_ERR)
		nic->qps[qp].state = IBV_QPS_RTS;
}

int rdma_accept(struct rdma_cm_id *public, struct rdma_conn_param *param)
{
	struct id *id = inner(public);
	id->qp = param->qp_num;
	set_connected(id, public->ps != RDMA_PS_UDP);
	id->unanswered = false;
	trace("accept tos=%d ird=%d", id->tos, param->responder_resources);
	if (is_iwarp()) {
		open_connection(id->qp, id->peer.qp, &id->path);
		open_connection(id->peer.qp, id->qp, &id->peer.path);
		tell_self(public, RDMA_CM_EVENT_ESTABLISHED, 0);
	}
	return tell_peer(public, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, param, ACCEPT_DATA);
}

int rdma_establish(struct rdma_cm_id *id)
{
	set_connected(inner(id), true);
	return tell_peer(id, RDMA_CM_EVENT_ESTABLISHED, 0, NULL, 0);
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event) { return 0; }

int rdma_reject(struct rdma_cm_id *id, const void *data, uint8_t size)
{
	struct rdma_conn_param param = { .private_data = data, .private_data_len = size };
	inner(id)->unanswered = false;
	return tell_peer(id, RDMA_CM_EVENT_REJECTED, refusal_status(REASON_CONSUMER), &param, REJECT_DATA);
}

int rdma_disconnect(struct rdma_cm_id *public)
{
	struct id *id = inner(public);
	if (!id->connected)
		return refuse(EINVAL);
	set_connected(id, false);
	if (is_iwarp() && nic->qps[id->peer.qp].connection_open) // the peer's device sees the FIN before its program hears of it
		fail_qp(id->peer.qp);
	tell_peer(public, RDMA_CM_EVENT_DISCONNECTED, 0, NULL, 0);
	return tell_self(public, RDMA_CM_EVENT_DISCONNECTED, 0);
}

int rdma_destroy_id(struct rdma_cm_id *public)
{
	struct id *id = inner(public);
	id->destroyed = true;
	if (id->unanswered)
		rdma_reject(public, NULL, 0);
	if (id->connected)
		tell_peer(public, RDMA_CM_EVENT_DISCONNECTED, 0, NULL, 0);
	if (id->binding) {
		nic->binding_keys[id->binding] = 0;
		release(BINDINGS, id->binding);
	}
	set_connected(id, false);
	id->binding = 0;
	return 0;
}

struct ibv_context **rdma_get_devices(int *count) { return fail_with(ENODEV); }
