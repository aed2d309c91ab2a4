// librdmacm, for QPs that the caller owns. Both ends are on this machine, so a port number finds a listener.
#include "model.h"

struct channel {
	struct rdma_event_channel public;
	uint32_t mailbox;
};

struct id {
	struct rdma_cm_id public;
	struct cm_end peer;
	uint32_t qp, ird, ord, tos;
	int device;
	uint16_t port; // if it has taken one
	bool destroyed, connected, unanswered, passive;
};

// On InfiniBand and RoCE, private data arrives padded to these sizes.
enum { REQUEST_DATA = 56, ACCEPT_DATA = 196, REJECT_DATA = 148 };
enum { REASON_NO_LISTENER = 8, REASON_CONSUMER = 28 };

static int refuse(int code)
{
	errno = code;
	return -1;
}

static struct id *inner(struct rdma_cm_id *id) { return (struct id *)id; }
static uint32_t mailbox_of(struct rdma_cm_id *id) { return ((struct channel *)id->channel)->mailbox; }
static size_t size_of(const struct sockaddr *addr) { return addr->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in); }
static uint16_t port_in(const struct sockaddr *addr) { return ntohs(((struct sockaddr_in *)addr)->sin_port); }

static struct binding *binding_of(struct rdma_cm_id *id, const struct sockaddr *addr, uint16_t port)
{
	return &nic->bindings[(addr->sa_family == AF_INET6) + 2 * (id->ps == RDMA_PS_UDP)][port];
}

static bool is_wildcard(const struct sockaddr *addr)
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

static int tell_self(struct rdma_cm_id *id, enum rdma_cm_event_type kind, int status)
{
	struct cm_message message = { .event = { .id = id, .event = kind, .status = status } };
	post(mailbox_of(id), &message, sizeof message);
	return 0;
}

static int tell_peer(struct rdma_cm_id *id, enum rdma_cm_event_type kind, int status, const struct rdma_conn_param *param, int room)
{
	struct cm_message message = {
		.event = { .id = inner(id)->peer.id, .event = kind, .status = status },
		.from = { .mailbox = mailbox_of(id), .id = id, .addr = id->route.addr.src_storage, .mtu = active_mtu(), .tos = inner(id)->tos },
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
	*id = &MAKE(struct id, .device = -1, .public = { .channel = channel, .context = context, .ps = space, .qp_type = IBV_QPT_RC })->public;
	return 0;
}

// take_request makes the id of a connect request.
static void take_request(struct cm_message *message)
{
	struct rdma_cm_event *event = &message->event;
	event->listen_id = event->id;
	rdma_create_id(event->listen_id->channel, &event->id, event->listen_id->context, event->listen_id->ps);
	event->id->route.addr.src_storage = message->to;
	event->id->route.addr.dst_storage = message->from.addr;
	int device = device_with(&event->id->route.addr.src_addr);
	attach(event->id, device < 0 ? 0 : device);
	struct id *child = inner(event->id);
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
	}
	if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE && is_iwarp()) {
		event->event = RDMA_CM_EVENT_ESTABLISHED;
		id->connected = true;
	}
	if (event->event == RDMA_CM_EVENT_DISCONNECTED && is_iwarp()) {
		id->connected = false;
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

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	uint16_t wanted = port_in(addr), port;
	int device = is_wildcard(addr) ? -1 : device_with(addr);
	if (device < 0 && !is_wildcard(addr))
		return refuse(ENODEV);
	for (;;) {
		port = wanted ?: 32768 + nic->serial++ % 28000;
		if (atomic_compare_exchange_strong(&binding_of(id, addr, port)->mailbox, &(unsigned){ 0 }, mailbox_of(id)))
			break;
		if (wanted)
			return refuse(EADDRINUSE);
	}
	binding_of(id, addr, port)->device = device;
	memcpy(&binding_of(id, addr, port)->addr, addr, size_of(addr));
	memcpy(&id->route.addr.src_storage, addr, size_of(addr));
	id->route.addr.src_sin.sin_port = htons(port);
	inner(id)->port = port;
	if (device >= 0)
		attach(id, device);
	return 0;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	binding_of(id, &id->route.addr.src_addr, inner(id)->port)->listener = id;
	return 0;
}

// With no source, the route to an address of this machine leaves from that address.
int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *remote, int millis)
{
	struct sockaddr_in6 local;
	memcpy(&id->route.addr.dst_storage, remote, size_of(remote));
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

static int refusal_status(int reason) { return is_iwarp() ? -ECONNREFUSED : reason; }

// A listener hears only the device that it was bound to, even if its address has moved.
// An address that this host lacks may belong to a host in another network namespace.
static bool hears(const struct binding *binding, const struct sockaddr *remote)
{
	int device = device_with(remote);
	return binding->device < 0 || (device < 0 ? same_host((struct sockaddr *)&binding->addr, remote) : binding->device == device);
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	struct sockaddr *remote = &id->route.addr.dst_addr;
	struct binding *binding = binding_of(id, remote, port_in(remote));
	inner(id)->qp = param->qp_num;
	inner(id)->peer = (struct cm_end){ .mailbox = binding->mailbox, .id = binding->listener };
	if (!inner(id)->peer.id || !hears(binding, remote))
		return tell_self(id, RDMA_CM_EVENT_REJECTED, refusal_status(REASON_NO_LISTENER));
	return tell_peer(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0, param, REQUEST_DATA);
}

// Linux hashes the two ports of a RoCEv2 connection into the flow label of its request, and both ends use that label.
static uint32_t flow_label_of(struct rdma_cm_id *id)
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
	if (attr->qp_state == IBV_QPS_RTR) {
		*mask |= IBV_QP_DEST_QPN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_PATH_MTU | IBV_QP_AV;
		attr->dest_qp_num = id->peer.qp;
		attr->max_dest_rd_atomic = id->ird;
		attr->path_mtu = id->passive ? id->peer.mtu : active_mtu();
		attr->ah_attr = (struct ibv_ah_attr){ .is_global = profile.link_layer == IBV_LINK_LAYER_ETHERNET, .port_num = 1 };
		if (attr->ah_attr.is_global)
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
static void open_connection(uint32_t qp, uint32_t peer)
{
	nic->qps[qp].peer = peer;
	nic->qps[qp].connection_open = true;
	if (nic->qps[qp].state != IBV_QPS_ERR)
		nic->qps[qp].state = IBV_QPS_RTS;
}

int rdma_accept(struct rdma_cm_id *public, struct rdma_conn_param *param)
{
	struct id *id = inner(public);
	id->qp = param->qp_num;
	id->connected = public->ps != RDMA_PS_UDP;
	id->unanswered = false;
	trace("accept tos=%d ird=%d", id->tos, param->responder_resources);
	if (is_iwarp()) {
		open_connection(id->qp, id->peer.qp);
		open_connection(id->peer.qp, id->qp);
		tell_self(public, RDMA_CM_EVENT_ESTABLISHED, 0);
	}
	return tell_peer(public, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, param, ACCEPT_DATA);
}

int rdma_establish(struct rdma_cm_id *id)
{
	inner(id)->connected = true;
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
	id->connected = false;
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
	if (id->port)
		*binding_of(public, &public->route.addr.src_addr, id->port) = (struct binding){};
	id->connected = false;
	id->port = 0;
	return 0;
}

struct ibv_context **rdma_get_devices(int *count) { return fail_with(ENODEV); }
