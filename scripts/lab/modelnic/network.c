// The addresses, routes and neighbours of the cluster's nodes. The look-ups are those of Linux's drivers/infiniband/core/addr.c.
#include "model.h"
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/ioctl.h>

int enter_node(int node)
{
	char path[32];
	if (node == this_node)
		return -1;
	sprintf(path, node ? "/run/netns/node%02d" : "/dev/shm/head", node);
	int home = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC), there = open(path, O_RDONLY | O_CLOEXEC);
	if (home < 0 || setns(there, CLONE_NEWNET)) {
		perror("modelnic: cannot enter another node's network namespace, which needs root and two free descriptors");
		abort();
	}
	close(there);
	return home;
}

void leave_node(int home)
{
	if (home >= 0 && (setns(home, CLONE_NEWNET) || close(home)))
		abort();
}

static int socket_on(int node, int family, int protocol)
{
	int home = enter_node(node), fd = socket(family, SOCK_DGRAM | SOCK_CLOEXEC, protocol);
	leave_node(home);
	return fd;
}

static struct in6_addr gid_from_bytes(int family, const void *bytes)
{
	struct in6_addr gid = { .s6_addr = { [10] = 0xff, 0xff } };
	memcpy(gid.s6_addr + (family == AF_INET ? 12 : 0), bytes, family == AF_INET ? 4 : 16);
	return gid;
}

struct in6_addr gid_from(const struct sockaddr *addr)
{
	if (addr->sa_family == AF_INET)
		return gid_from_bytes(AF_INET, &((struct sockaddr_in *)addr)->sin_addr);
	return ((struct sockaddr_in6 *)addr)->sin6_addr;
}

int addresses_of(int port, struct in6_addr *list, int room)
{
	char name[IFNAMSIZ];
	struct ifaddrs *all;
	sprintf(name, "model%d", port % MAX_DEVICES);
	int count = 0, home = enter_node(port / MAX_DEVICES), failed = getifaddrs(&all);
	leave_node(home);
	if (failed)
		return 0;
	for (struct ifaddrs *entry = all; entry && count < room; entry = entry->ifa_next) {
		int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
		if (strcmp(entry->ifa_name, name) || (family != AF_INET && family != AF_INET6))
			continue;
		list[count] = gid_from(entry->ifa_addr);
		count += !IN6_IS_ADDR_LINKLOCAL(&list[count]);
	}
	freeifaddrs(all);
	return count;
}

bool has_address(int port, const struct in6_addr *addr)
{
	struct in6_addr list[32] = { default_gid(port) };
	for (int count = 1 + addresses_of(port, list + 1, 31); count--;)
		if (IN6_ARE_ADDR_EQUAL(&list[count], addr))
			return true;
	return false;
}

struct interface interface_of(int port)
{
	struct interface found = {};
	struct ifreq request = {};
	sprintf(request.ifr_name, "model%d", port % MAX_DEVICES);
	int fd = socket_on(port / MAX_DEVICES, AF_INET, 0);
	if (ioctl(fd, SIOCGIFINDEX, &request) == 0)
		found.index = request.ifr_ifindex;
	if (ioctl(fd, SIOCGIFMTU, &request) == 0)
		found.mtu = request.ifr_mtu;
	if (ioctl(fd, SIOCGIFHWADDR, &request) == 0)
		memcpy(found.mac, request.ifr_hwaddr.sa_data, sizeof found.mac);
	close(fd);
	return found;
}

// A netlink message about a route or a neighbour. The two fixed headers have the same size.
struct netlink {
	struct nlmsghdr header;
	union {
		struct rtmsg route;
		struct ndmsg neighbour;
		int error;
	};
	char attributes[1024];
};

static struct netlink new_request(int type, int flags)
{
	return (struct netlink){ .header = { NLMSG_LENGTH(sizeof(struct rtmsg)), type, NLM_F_REQUEST | flags } };
}

static void add(struct netlink *message, int type, const void *data, int size)
{
	struct rtattr header = { RTA_LENGTH(size), type };
	char *end = (char *)message + message->header.nlmsg_len;
	memcpy(end, &header, sizeof header);
	memcpy(end + sizeof header, data, size);
	message->header.nlmsg_len += RTA_SPACE(size);
}

static int family_of(const struct in6_addr *addr) { return IN6_IS_ADDR_V4MAPPED(addr) ? AF_INET : AF_INET6; }

static void add_address(struct netlink *message, int type, const struct in6_addr *addr)
{
	int skipped = family_of(addr) == AF_INET ? 12 : 0;
	add(message, type, addr->s6_addr + skipped, 16 - skipped);
}

static void *attribute(struct netlink *message, int type)
{
	int left = message->header.nlmsg_len - offsetof(struct netlink, attributes);
	for (struct rtattr *entry = (void *)message->attributes; RTA_OK(entry, left); entry = RTA_NEXT(entry, left))
		if (entry->rta_type == type)
			return RTA_DATA(entry);
	return NULL;
}

// ask replaces a request by the answer of a node's kernel, and returns 0 or an errno.
static int ask(int node, struct netlink *message)
{
	int fd = socket_on(node, AF_NETLINK, NETLINK_ROUTE), code = 0;
	if (fd < 0 || send(fd, message, message->header.nlmsg_len, 0) < 0 || recv(fd, message, sizeof *message, 0) < 0)
		code = errno;
	else if (message->header.nlmsg_type == NLMSG_ERROR)
		code = -message->error;
	close(fd);
	return code;
}

int find_route(struct path *path, struct in6_addr *next_hop)
{
	bool has_source = path->port >= 0;
	int family = family_of(&path->dest);
	struct netlink message = new_request(RTM_GETROUTE, 0);
	message.route = (struct rtmsg){ .rtm_family = family, .rtm_dst_len = family == AF_INET ? 32 : 128 };
	add_address(&message, RTA_DST, &path->dest);
	if (has_source) {
		if (family_of(&path->source) != family)
			return EINVAL;
		message.route.rtm_src_len = message.route.rtm_dst_len;
		add_address(&message, RTA_SRC, &path->source);
		add(&message, RTA_OIF, &(int){ interface_of(path->port).index }, sizeof(int));
	}
	int code = ask(has_source ? path->port / MAX_DEVICES : this_node, &message);
	if (code)
		return code;
	void *gateway = attribute(&message, RTA_GATEWAY), *source = attribute(&message, RTA_PREFSRC);
	int *leaves_by = attribute(&message, RTA_OIF);
	bool is_local = message.route.rtm_type == RTN_LOCAL;
	*next_hop = gateway ? gid_from_bytes(family, gateway) : path->dest;
	if (has_source)
		return 0;
	for (int device = 0; this_node && source && leaves_by && device < nic->nics; device++) {
		path->source = is_local ? path->dest : gid_from_bytes(family, source);
		path->port = port_of(device);
		bool is_chosen = is_local || interface_of(path->port).index == *leaves_by;
		if (is_chosen && !nic->ports[path->port].removed && has_address(path->port, &path->source))
			return 0;
	}
	return ENODEV;
}

bool find_neighbour(struct path *path, const struct in6_addr *next_hop, int millis)
{
	enum { VALID = NUD_PERMANENT | NUD_NOARP | NUD_REACHABLE | NUD_PROBE | NUD_STALE | NUD_DELAY };
	struct interface own = interface_of(path->port);
	memcpy(path->source_mac, own.mac, sizeof own.mac);
	memcpy(path->dest_mac, own.mac, sizeof own.mac);
	if (has_address(path->port, next_hop))
		return true;
	int64_t end = now() + (int64_t)millis * MILLISECOND;
	for (int tries = 0;; tries++) {
		struct netlink query = new_request(RTM_GETNEIGH, 0), use = new_request(RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_ACK);
		query.neighbour = use.neighbour = (struct ndmsg){ .ndm_family = family_of(next_hop), .ndm_ifindex = own.index };
		add_address(&query, NDA_DST, next_hop);
		if (ask(path->port / MAX_DEVICES, &query) == 0 && query.neighbour.ndm_state & VALID && attribute(&query, NDA_LLADDR)) {
			memcpy(path->dest_mac, attribute(&query, NDA_LLADDR), sizeof path->dest_mac);
			return true;
		}
		if (tries > 0 && now() >= end)
			return false;
		// NTF_USE makes the kernel ask for the address, as it would for a packet.
		use.neighbour.ndm_flags = NTF_USE;
		add_address(&use, NDA_DST, next_hop);
		ask(path->port / MAX_DEVICES, &use);
		if (tries > 0)
			sleep_until(now() + (tries < 10 ? 1 : 20) * MILLISECOND);
	}
}
