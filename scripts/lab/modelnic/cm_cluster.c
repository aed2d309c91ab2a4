// The connection manager in the cluster, where an address needs a route and a message can be lost.
#include "cm.h"
#include <pthread.h>
#include <signal.h>

enum { MESSAGE_SIZE = 256, RETRIES = 15, ROCE_PORT = 4791, SIDR_UNSUPPORTED = 1 };

// A task is work that has to wait. The kernel does such work in the background, so a task has a thread of its own.
struct task {
	struct rdma_cm_id *id;
	struct in6_addr next_hop;
	int millis;
	struct cm_message message;
};

static void start(void *(*work)(void *), struct task task)
{
	pthread_t thread;
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	if (pthread_create(&thread, NULL, work, memcpy(malloc(sizeof task), &task, sizeof task)))
		abort();
	pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// On InfiniBand, rdma_cm uses the partition of the IPoIB interface.
static int ipoib_pkey_index(int port) { return nic->ports[port].is_partitioned; }

static void aim_at_port(struct path *path, int port)
{
	path->lid = port;
	path->dest = default_gid(port);
	path->is_global = nic->ports[port].needs_grh || nic->ports[path->port].needs_grh;
	path->pkey_index = ipoib_pkey_index(path->port);
}

// On InfiniBand the neighbour's hardware address names the destination port. ARP works only if IPoIB can reach that port.
static bool resolve(const struct task *task, int millis)
{
	struct path *path = &inner(task->id)->path, found = *path;
	if (!find_neighbour(&found, &task->next_hop, millis))
		return false;
	if (!is_ethernet()) {
		int port = port_with_mac(found.dest_mac);
		if (port < 0)
			return false;
		aim_at_port(&found, port);
		if (!carries(&found, port, ipoib_pkey_index(port), 0))
			return false;
	}
	*path = found;
	tell_self(task->id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	return true;
}

static void *keep_resolving(void *argument)
{
	struct task *task = argument;
	int64_t end = now() + (int64_t)task->millis * MILLISECOND;
	if (!resolve(task, task->millis)) {
		sleep_until(end);
		tell_self(task->id, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
	}
	free(task);
	return NULL;
}

static int bind_to_gid(struct rdma_cm_id *id, const struct in6_addr *gid)
{
	struct sockaddr_in four = { .sin_family = AF_INET, .sin_addr = { gid->s6_addr32[3] } };
	struct sockaddr_in6 six = { .sin6_family = AF_INET6, .sin6_addr = *gid };
	return rdma_bind_addr(id, IN6_IS_ADDR_V4MAPPED(gid) ? (struct sockaddr *)&four : (struct sockaddr *)&six);
}

// As in Linux, the call itself fails if there is no route. An event reports a route by another interface, or a silent neighbour.
int resolve_in_cluster(struct rdma_cm_id *id, struct sockaddr *source, int millis)
{
	struct path *path = &inner(id)->path;
	struct task task = { .id = id, .millis = millis };
	if (!inner(id)->binding && source && !is_wildcard(source) && rdma_bind_addr(id, source))
		return -1;
	bool has_source = inner(id)->device >= 0;
	*path = (struct path){ .port = has_source ? port_of(inner(id)->device) : -1, .dest = gid_from(&id->route.addr.dst_addr) };
	path->source = gid_from(&id->route.addr.src_addr);
	int code = find_route(path, &task.next_hop);
	if (code == ENODEV && !has_source)
		return tell_self(id, RDMA_CM_EVENT_ADDR_ERROR, -ENODEV);
	if (code)
		return refuse(code);
	if (!has_source && bind_to_gid(id, &path->source))
		return -1;
	if (!resolve(&task, 0))
		start(keep_resolving, task);
	return 0;
}

void set_flow(struct rdma_cm_id *id)
{
	struct path *path = &inner(id)->path;
	path->tos = inner(id)->tos;
	path->source_port = is_iwarp() ? port_in(&id->route.addr.src_addr) : ibv_flow_label_to_udp_sport(flow_label_of(id));
	path->dest_port = is_iwarp() ? port_in(&id->route.addr.dst_addr) : ROCE_PORT;
}

struct ibv_ah_attr route_of(struct rdma_cm_id *id)
{
	const struct path *path = &inner(id)->path;
	struct ibv_ah_attr route = { .dlid = path->lid, .port_num = 1, .is_global = is_ethernet() || path->is_global };
	if (!route.is_global)
		return route;
	route.grh = (struct ibv_global_route){ .hop_limit = 64, .traffic_class = inner(id)->tos };
	memcpy(&route.grh.dgid, &path->dest, sizeof path->dest);
	if (is_ethernet()) {
		route.grh.flow_label = flow_label_of(id);
		for (route.grh.sgid_index = 1; route.grh.sgid_index < MAX_GIDS; route.grh.sgid_index += 2)
			if (memcmp(gid_at(path->port, route.grh.sgid_index).s6_addr, &path->source, sizeof path->source) == 0)
				break;
	}
	return route;
}

static bool reaches(const struct path *path, int port) { return carries(path, port, ipoib_pkey_index(port), MESSAGE_SIZE); }

// receiver_of gives the port that receives a request, or -1. On Ethernet the search starts at the next hop, which is usually that port.
static int receiver_of(const struct path *path)
{
	if (!is_ethernet())
		return reaches(path, path->lid) ? path->lid : -1;
	int ports = (nic->nodes + 1) * MAX_DEVICES, first = ports + port_with_mac(path->dest_mac);
	for (int step = 0; step < ports; step++) {
		int port = (first + step) % ports;
		if (port >= MAX_DEVICES && port % MAX_DEVICES < nic->nics && has_address(port, &path->dest) && reaches(path, port))
			return port;
	}
	return -1;
}

// The receiver of a request answers by the same port. On Ethernet it needs a route and a neighbour for that.
static bool find_way_back(const struct path *out, int port, struct path *back)
{
	struct in6_addr next_hop;
	*back = (struct path){
		.port = port, .source = out->dest, .dest = out->source, .tos = out->tos,
		.source_port = is_iwarp() ? out->dest_port : out->source_port, .dest_port = is_iwarp() ? out->source_port : out->dest_port,
	};
	if (is_ethernet())
		return find_route(back, &next_hop) == 0 && find_neighbour(back, &next_hop, 0);
	aim_at_port(back, out->port);
	return true;
}

static bool deliver_request(struct rdma_cm_id *id, struct cm_message *message)
{
	const struct path *path = &inner(id)->path;
	struct in6_addr dest = gid_from(&id->route.addr.dst_addr);
	int port = receiver_of(path);
	if (port < 0 || !find_way_back(path, port, &message->back))
		return false;
	bool is_heard = (is_ethernet() || has_address(port, &dest)) && find_listener(id, port);
	// A refusal must travel back. So must TCP's handshake, before an iWARP listener hears anything.
	if ((!is_heard || is_iwarp()) && !reaches(&message->back, path->port))
		return false;
	message->event.id = inner(id)->peer.id;
	if (is_heard)
		post(inner(id)->peer.mailbox, message, sizeof *message);
	else if (id->ps == RDMA_PS_UDP)
		tell_self(id, RDMA_CM_EVENT_UNREACHABLE, SIDR_UNSUPPORTED);
	else
		tell_self(id, RDMA_CM_EVENT_REJECTED, refusal_status(REASON_NO_LISTENER));
	return true;
}

static bool deliver(struct rdma_cm_id *id, struct cm_message *message)
{
	if (message->event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
		return inner(id)->destroyed || deliver_request(id, message);
	if (!reaches(&inner(id)->path, inner(id)->peer.port))
		return false;
	post(inner(id)->peer.mailbox, message, sizeof *message);
	return true;
}

// give_up tells each end that was waiting for the lost message, or for the answer to it.
static void give_up(struct rdma_cm_id *id, enum rdma_cm_event_type lost)
{
	struct cm_message message = { .event = { .id = inner(id)->peer.id, .event = RDMA_CM_EVENT_UNREACHABLE, .status = -ETIMEDOUT } };
	if (lost == RDMA_CM_EVENT_CONNECT_REQUEST || (lost == RDMA_CM_EVENT_CONNECT_RESPONSE && id->ps != RDMA_PS_UDP))
		tell_self(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
	if (lost != RDMA_CM_EVENT_CONNECT_REQUEST && lost != RDMA_CM_EVENT_DISCONNECTED)
		post(inner(id)->peer.mailbox, &message, sizeof message);
}

static void *keep_sending(void *argument)
{
	struct task *task = argument;
	bool delivered = false;
	for (int retry = 0; retry < RETRIES && !delivered; retry++) {
		sleep_until(now() + (int64_t)task->millis * MILLISECOND);
		delivered = deliver(task->id, &task->message);
	}
	if (!delivered)
		give_up(task->id, task->message.event.event);
	free(task);
	return NULL;
}

void send_in_cluster(struct rdma_cm_id *id, const struct cm_message *message)
{
	struct task task = { .id = id, .message = *message, .millis = setting("MODELNIC_CM_TIMEOUT", 250) };
	if (!deliver(id, &task.message))
		start(keep_sending, task);
}
