// The paths of QPs in the cluster: whether a request gets through, and how long it takes.
#include "model.h"

enum {
	ROCE_PORT = 4791, NEIGHBOUR_MILLIS = 1000, LARGEST_SEGMENT = 9000,
	CHECK_INTERVAL = 2 * MILLISECOND, ADDRESS_CHECK_INTERVAL = 1000 * MILLISECOND,
	// A post blocks while its QP retries, so the timeout is kept shorter than most QPs ask for.
	LONGEST_TIMEOUT = 16 * MILLISECOND,
};

int set_path(struct path *path, int port, const struct ibv_ah_attr *attr, uint32_t default_label)
{
	struct path made = { .port = port, .pkey_index = path->pkey_index, .lid = attr->dlid, .level = attr->sl & 15 };
	if (attr->port_num != 1 || (!attr->is_global && (is_ethernet() || nic->ports[port].needs_grh)))
		return EINVAL;
	if (attr->is_global) {
		made.is_global = true;
		made.tos = attr->grh.traffic_class;
		made.source = gid_at(port, attr->grh.sgid_index);
		memcpy(&made.dest, &attr->grh.dgid, sizeof made.dest);
		if (IN6_IS_ADDR_UNSPECIFIED(&made.source))
			return ENODATA;
	}
	if (is_ethernet()) {
		struct in6_addr next_hop;
		made.source_port = ibv_flow_label_to_udp_sport(attr->grh.flow_label ?: default_label);
		made.dest_port = ROCE_PORT;
		int code = find_route(&made, &next_hop);
		if (code || !find_neighbour(&made, &next_hop, NEIGHBOUR_MILLIS))
			return code ?: ETIMEDOUT;
	}
	*path = made;
	return 0;
}

static bool can_receive(uint32_t qp)
{
	return nic->owners[QPS][qp] && nic->qps[qp].state >= IBV_QPS_RTR && nic->qps[qp].state != IBV_QPS_ERR;
}

bool datagram_arrives(uint32_t qp, struct ibv_ah *ah, uint32_t peer, uint32_t length)
{
	struct address_handle *handle = (struct address_handle *)ah;
	struct path path = handle->path, *far = &nic->qps[peer].path;
	path.pkey_index = nic->qps[qp].path.pkey_index;
	if (!can_receive(peer))
		return false;
	// A RoCE port takes only packets for its own addresses. They are slow to read, so the handle remembers the result.
	if (is_ethernet() && (handle->checked_port != far->port || now() - handle->checked_at > ADDRESS_CHECK_INTERVAL)) {
		if (!has_address(far->port, &path.dest))
			return false;
		handle->checked_port = far->port;
		handle->checked_at = now();
	}
	uint32_t one_in = nic->ports[far->port].loses_one_in;
	return carries(&path, far->port, far->pkey_index, length) && !(one_in && random_number() % one_in == 0);
}

static bool makes_round_trip(uint32_t qp, uint32_t out, uint32_t back)
{
	const struct queue_pair *own = &nic->qps[qp], *peer = &nic->qps[own->peer];
	if (!can_receive(own->peer) || peer->peer != qp)
		return false;
	if (is_ethernet() && !IN6_ARE_ADDR_EQUAL(&own->path.dest, &peer->path.source) && !has_address(peer->path.port, &own->path.dest))
		return false;
	return carries(&own->path, peer->path.port, peer->path.pkey_index, out) &&
	       carries(&peer->path, own->path.port, own->path.pkey_index, back);
}

// A pacer is this process's use of one port. It has the virtual time at which the last request ended, and the real time.
static struct pacer {
	_Atomic int64_t virtual_end, real_end;
} pacers[MAX_DEVICES];

static struct pacer *pacer_of(const struct qp *qp) { return &pacers[nic->qps[qp->public.qp_num].path.port % MAX_DEVICES]; }

bool is_acknowledged(struct qp *qp, uint32_t length, bool reads)
{
	uint32_t mtu = is_iwarp() ? LARGEST_SEGMENT : 128u << nic->qps[qp->public.qp_num].mtu, packet = length < mtu ? length : mtu;
	uint32_t out = reads ? 0 : packet, back = reads ? packet : 0;
	bool is_recent = now() - qp->checked_at < CHECK_INTERVAL;
	if (is_recent && out <= qp->checked_out && back <= qp->checked_back)
		return true;
	int64_t timeout = qp->timeout && qp->timeout < 12 ? 4096 << qp->timeout : LONGEST_TIMEOUT;
	for (int retries = 0; !makes_round_trip(qp->public.qp_num, out, back); retries++) {
		sleep_until(now() + timeout);
		pacer_of(qp)->real_end = 0; // The time that a retry takes is not made up later.
		if (retries == qp->retries)
			return false;
	}
	qp->checked_out = is_recent && qp->checked_out > out ? qp->checked_out : out;
	qp->checked_back = is_recent && qp->checked_back > back ? qp->checked_back : back;
	qp->checked_at = now();
	return true;
}

static int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

// occupy gives a request its turn on one of a port's clocks, and returns the time at which that turn ends.
static int64_t occupy(_Atomic int64_t *clock, const struct port *port, int64_t earliest, uint32_t length)
{
	int64_t mbps = port->slow_mbps ?: CLUSTER_GBPS * 1000, duration = (length * 8000l + mbps - 1) / mbps, before = *clock;
	while (!atomic_compare_exchange_weak(clock, &before, later(before, earliest) + duration))
		continue;
	return later(before, earliest) + duration;
}

// A real NIC works through its queue while the process is descheduled. The model imitates that by letting a request start
// in the past, where the previous request ended. Time in which the QP had nothing to do is never made up in that way.
void pace(struct qp *qp, int from, int to, uint32_t length, bool signaled)
{
	enum {
		UNPACED_BYTES = 64, MOST_BEHIND = 30 * MILLISECOND, MOST_AHEAD = MILLISECOND,
		LONGEST_PAUSE = 200 * MICROSECOND, SHORTEST_SLEEP = 10 * MICROSECOND,
	};
	if (length <= UNPACED_BYTES)
		return;
	struct pacer *pacer = pacer_of(qp);
	int64_t start = now(), pause = start - pacer->real_end, earliest = pacer->virtual_end;
	bool was_idle = (int32_t)(qp->last_paced - nic->qps[qp->public.qp_num].retired) <= 0;
	if (pause > (was_idle ? LONGEST_PAUSE : MOST_BEHIND))
		earliest = start;
	else if (was_idle)
		earliest += pause;
	earliest = earliest > start ? start : later(earliest, start - MOST_BEHIND);
	int64_t end = later(occupy(&nic->ports[from].sent_until, &nic->ports[from], earliest, length),
			    occupy(&nic->ports[to].received_until, &nic->ports[to], earliest, length));
	pacer->virtual_end = end;
	qp->last_paced = qp->posted;
	// Only a completion shows the sender the time, so a request with no completion may run a little ahead.
	if (!signaled && end - start < MOST_AHEAD)
		return;
	if (end - start > SHORTEST_SLEEP)
		sleep_until(end);
	while (now() < end)
		continue;
}

void end_pacing(struct qp *qp) { pacer_of(qp)->real_end = now(); }
