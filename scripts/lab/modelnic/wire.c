// This file decides whether one packet crosses the cluster's network.
//
// On Ethernet it sends a real frame from the sender's interface, and looks for that frame at the receiver's interface.
// Both ends use packet sockets, because a NIC bypasses its host's routes and firewall once it has the MAC address.
#include "model.h"
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <poll.h>
#include <pthread.h>

// A frame has its mark at a fixed place, after the longest headers. The mark names the process and the frame.
enum { MARK_AT = 76, SMALLEST_FRAME = MARK_AT + 8, LOOPBACK_INDEX = 1, HOP_LIMIT = 64 };

static pthread_mutex_t wire = PTHREAD_MUTEX_INITIALIZER;
static int taps[MAX_NODES], interfaces[MAX_NODES * MAX_DEVICES];
static uint32_t frames_sent;
static uint8_t frame[1 << 16];

// tap_on gives this process's packet socket in a node. The socket receives only frames that have this process's mark.
static int tap_on(int node)
{
	if (taps[node])
		return taps[node];
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, MARK_AT), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ~this_process, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SMALLEST_FRAME), BPF_STMT(BPF_RET | BPF_K, 0),
	};
	struct sock_fprog filter = { sizeof code / sizeof *code, code };
	struct sockaddr_ll all = { .sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_ALL) };
	int home = enter_node(node), fd = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	leave_node(home);
	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) ||
	    bind(fd, (struct sockaddr *)&all, sizeof all)) {
		perror("modelnic: cannot open a packet socket, which needs root");
		abort();
	}
	return taps[node] = fd;
}

static int index_of(int port) { return interfaces[port] ?: (interfaces[port] = interface_of(port).index); }

static uint16_t checksum(const uint8_t *bytes, size_t size)
{
	uint32_t sum = 0;
	for (size_t i = 0; i < size; i += 2)
		sum += bytes[i] << 8 | bytes[i + 1];
	sum = (sum & 0xffff) + (sum >> 16);
	return htons(~(sum + (sum >> 16)));
}

// build_frame writes the headers, and returns the frame's size. The UDP or TCP checksum is wrong on purpose.
// Switches and routers ignore that checksum, but the receiving kernel drops the packet silently, as if the NIC had taken it.
static size_t build_frame(const struct path *path, uint32_t payload)
{
	enum { UDP_BTH_RETH_ICRC = 8 + 12 + 16 + 4, TCP = 20 };
	bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&path->dest);
	size_t ip_size = is_ipv4 ? sizeof(struct ip) : sizeof(struct ip6_hdr), inner = payload + (is_iwarp() ? TCP : UDP_BTH_RETH_ICRC);
	if (ETH_HLEN + ip_size + inner < SMALLEST_FRAME)
		inner = SMALLEST_FRAME - ETH_HLEN - ip_size;
	if (is_iwarp() && payload > 1000) { // TCP's segments fit the interface.
		size_t room = interface_of(path->port).mtu - ip_size;
		inner = inner < room ? inner : room;
	}
	uint8_t protocol = is_iwarp() ? IPPROTO_TCP : IPPROTO_UDP;
	memset(frame, 0, SMALLEST_FRAME);
	memcpy(frame, path->dest_mac, ETH_ALEN);
	memcpy(frame + ETH_ALEN, path->source_mac, ETH_ALEN);
	memcpy(frame + 2 * ETH_ALEN, &(uint16_t){ htons(is_ipv4 ? ETH_P_IP : ETH_P_IPV6) }, 2);
	if (is_ipv4) {
		struct ip header = {
			.ip_v = 4, .ip_hl = 5, .ip_tos = path->tos, .ip_len = htons(ip_size + inner), .ip_off = htons(IP_DF),
			.ip_ttl = HOP_LIMIT, .ip_p = protocol,
			.ip_src = { path->source.s6_addr32[3] }, .ip_dst = { path->dest.s6_addr32[3] },
		};
		header.ip_sum = checksum((uint8_t *)&header, sizeof header);
		memcpy(frame + ETH_HLEN, &header, sizeof header);
	} else {
		struct ip6_hdr header = { .ip6_src = path->source, .ip6_dst = path->dest };
		header.ip6_flow = htonl(6 << 28 | path->tos << 20);
		header.ip6_plen = htons(inner);
		header.ip6_nxt = protocol;
		header.ip6_hlim = HOP_LIMIT;
		memcpy(frame + ETH_HLEN, &header, sizeof header);
	}
	uint16_t transport[] = { htons(path->source_port), htons(path->dest_port), htons(inner), 1, 0, 0, htons(0x5010), 0 };
	memcpy(frame + ETH_HLEN + ip_size, transport, is_iwarp() ? sizeof transport : 8);
	return ETH_HLEN + ip_size + inner;
}

// send_frame marks the frame and sends it. It returns the frame's number, or 0 if the interface refused the frame.
static uint32_t send_frame(int tap, int interface, size_t size)
{
	uint32_t mark[] = { htonl(~this_process), ++frames_sent };
	struct sockaddr_ll to = { .sll_family = AF_PACKET, .sll_ifindex = interface };
	memcpy(&to.sll_protocol, frame + 2 * ETH_ALEN, 2);
	memcpy(frame + MARK_AT, mark, sizeof mark);
	return sendto(tap, frame, size, 0, (struct sockaddr *)&to, sizeof to) < 0 ? 0 : mark[1];
}

// arrives reports whether the frame has come to the interface with the interface's own MAC address, or does so in time.
static bool arrives(int tap, int interface, uint32_t number, int millis)
{
	for (int64_t end = now() + (int64_t)millis * MILLISECOND;;) {
		uint8_t got[SMALLEST_FRAME];
		struct sockaddr_ll from;
		if (recvfrom(tap, got, sizeof got, 0, (struct sockaddr *)&from, &(socklen_t){ sizeof from }) == sizeof got) {
			if (from.sll_ifindex == interface && from.sll_pkttype == PACKET_HOST && memcmp(got + MARK_AT + 4, &number, 4) == 0)
				return true;
		} else if (now() >= end) {
			return false;
		} else {
			poll(&(struct pollfd){ tap, POLLIN }, 1, 1);
		}
	}
}

// A socket also collects frames that only pass through its namespace. They must not fill its buffer.
static void empty(int tap)
{
	for (char byte; recv(tap, &byte, 1, 0) >= 0;)
		continue;
}

// The kernel usually delivers a frame before sendto returns, but a busy CPU may leave the frame in its backlog queue.
// That queue keeps its order. So when a later frame has come back through lo, the earlier frame has moved on by one hop.
static void flush_backlog(int tap)
{
	enum { MOST_HOPS = 6 };
	empty(tap);
	memset(frame, 0, SMALLEST_FRAME);
	memcpy(frame + 2 * ETH_ALEN, &(uint16_t){ htons(ETH_P_802_EX1) }, 2);
	for (int hop = 0; hop < MOST_HOPS; hop++) {
		uint32_t number = send_frame(tap, LOOPBACK_INDEX, SMALLEST_FRAME);
		if (number)
			arrives(tap, LOOPBACK_INDEX, number, 1000);
	}
}

static bool ethernet_carries(const struct path *path, int to, uint32_t payload)
{
	enum { WAIT_AFTER_MIGRATION_MILLIS = 50 };
	if (to == path->port && memcmp(path->source_mac, path->dest_mac, ETH_ALEN) == 0)
		return true;
	pthread_mutex_lock(&wire);
	int near = tap_on(path->port / MAX_DEVICES), far = tap_on(to / MAX_DEVICES), interface = index_of(to);
	size_t size = build_frame(path, payload);
	empty(far);
	int cpu = sched_getcpu();
	uint32_t number = send_frame(near, index_of(path->port), size);
	bool arrived = number && arrives(far, interface, number, 0);
	if (number && !arrived) {
		// The flush reads and discards what its socket has, so it must not use the receiver's socket. Node 0 is the head.
		flush_backlog(tap_on(0));
		arrived = arrives(far, interface, number, sched_getcpu() == cpu ? 0 : WAIT_AFTER_MIGRATION_MILLIS);
	}
	pthread_mutex_unlock(&wire);
	return arrived;
}

// Two P_Keys match if they name the same partition, and at least one of them is a full member.
static bool pkeys_match(uint16_t a, uint16_t b) { return a & 0x7fff && (a & 0x7fff) == (b & 0x7fff) && (a | b) & 0x8000; }

static bool infiniband_carries(const struct path *path, int to, int pkey_index)
{
	struct port *near = &nic->ports[path->port], *far = &nic->ports[to];
	struct in6_addr gid = default_gid(to);
	if (path->lid != to || (path->is_global ? !IN6_ARE_ADDR_EQUAL(&path->dest, &gid) : far->needs_grh))
		return false;
	if ((near->dead_levels | far->dead_levels) >> path->level & 1)
		return false;
	if (!pkeys_match(pkey_of(path->port, path->pkey_index), pkey_of(to, pkey_index)))
		return false;
	if (to != path->port && (!near->bridge || near->bridge != far->bridge)) { // A cable may just have been moved.
		refresh_port(path->port);
		refresh_port(to);
		return near->bridge && near->bridge == far->bridge;
	}
	return true;
}

bool carries(const struct path *path, int to, int pkey_index, uint32_t payload)
{
	if (to < MAX_DEVICES || path->port < MAX_DEVICES || !is_active(path->port) || !is_active(to))
		return false;
	return is_ethernet() ? ethernet_carries(path, to, payload) : infiniband_carries(path, to, pkey_index);
}
