// A model NIC: a library that takes the place of libibverbs and librdmacm, and does each request
// inside its post, with memcpy. The processes that use it share tables in one mapped file, and tell
// each other of events through datagram sockets.
//
// On a single host every request reaches its peer at once. In the cluster lab each node has its own
// ports, and a request must first pass the checks of path.c, which ask the lab's real network.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

// What these headers declare is all that the library exports.
#pragma GCC visibility push(default)
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#pragma GCC visibility pop

enum { MAX_DEVICES = 8, MAX_OBJECTS = 16384, MAX_DEPTH = 32768, MAX_CQ_DEPTH = 1 << 18, MAX_SGES = 30 };
enum { MAX_NODES = 254, MAX_GIDS = 8, CLUSTER_GBPS = 10 };
enum { MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND };

// These are the tables whose entries a process can own. The QPs come first, because they refer to entries of the others.
enum table { QPS, RECEIVES, CQS, REGIONS, CONTEXTS, BINDINGS, TABLES };

// A profile is the limits and the habits of one driver.
struct profile {
	const char *name;
	enum ibv_transport_type transport;
	uint8_t link_layer;
	uint32_t vendor, flags, depth, sges, read_sges, inline_data, reads, message_size;
	bool has_windows, has_srq, sends_invalidate;
	bool counts_blocks;       // depth counts blocks of 64 bytes, of which a request takes at least four
	bool negates_errno;       // of a post
	bool refuses_after_close; // a post gives EINVAL once the peer has closed
	bool hides_read_depths;   // a connect request has 0 and the device's own limit for its depths
	bool resets_on_error;     // a QP that is moved to ERR resets a connection that is still open
};

// A region is an MR or a window. Its key is its index, with a tag in the low byte.
struct region {
	atomic_int windows;
	int pid, fd;
	uint32_t key, pd, access;
	uint64_t addr, length;
	bool is_window;
	uint32_t parent, qp; // of a window, while it is bound
	uint64_t serial;     // of the MR whose memory it is
	int gpu;             // This is 1 more than the number of the GPU that has the memory, or 0 for host memory.
};

struct completion {
	struct ibv_wc wc;
	uint32_t retires; // the requests of its QP, up to this one, whose places it frees
};

struct completion_queue {
	atomic_int lock, armed;
	atomic_uint head, tail;
	uint32_t mask, channel, async;
	bool overran;
	struct ibv_cq *owner;
	struct completion ring[MAX_CQ_DEPTH];
};

struct receive {
	uint64_t id;
	int sges;
	struct ibv_sge sge[MAX_SGES];
};

struct receive_queue {
	atomic_int lock;
	uint32_t depth, head, tail;
	struct receive ring[MAX_DEPTH];
};

// A port is port 1 of one device. Its number is MAX_DEVICES * node + device, which in the cluster is also its LID.
// The single host is node 0. So is the head of a cluster, which has no devices.
struct port {
	atomic_bool removed, down, stays_in_init, needs_grh, is_partitioned;
	atomic_int generation, lock, state, bridge;
	atomic_uint dead_levels, loses_one_in, slow_mbps;
	// Each of these virtual clocks gives the time at which the port will have moved all the data that it was given.
	_Atomic int64_t sent_until, received_until;
};

// A part is a link inside a host. It takes no time unless it has been made slow.
struct part {
	atomic_uint mbps;
	_Atomic int64_t until;
};

struct gpu {
	struct part link;
	atomic_bool is_busy, garbles;
};

// Each PCIe switch of a host has two NICs and two GPUs. Its uplink leads to the CPU, and its crossbar joins those four.
enum { PER_SWITCH = 2 };
struct inside {
	atomic_bool has_slow_part;
	struct part nics[MAX_DEVICES], uplinks[MAX_DEVICES / PER_SWITCH], crossbars[MAX_DEVICES / PER_SWITCH];
	struct gpu gpus[MAX_DEVICES];
};

// A path is what a NIC puts in the headers of a packet. An IPv4 address has the form of its GID.
struct path {
	int port;
	struct in6_addr source, dest;
	uint8_t source_mac[6], dest_mac[6], level, tos;
	uint16_t lid, pkey_index, source_port, dest_port;
	bool is_global;
};

// A cm_end is one end of a connection of the connection manager.
struct cm_end {
	uint32_t mailbox, qp, mtu, tos;
	int port;
	struct rdma_cm_id *id;
	struct sockaddr_storage addr;
	struct path path;
};

struct queue_pair {
	atomic_int state;
	uint32_t peer, pd, send_cq, recv_cq, receives, retired, async, mtu, qkey;
	bool is_datagram, shares_receives, connection_open;
	bool scatters_to_cqe; // The CPU copies its small receives to their place, as with mlx5.
	struct ibv_qp *owner;
	struct path path; // A datagram QP uses only the port and the P_Key index.
	// If the owner is killed, this id of the peer is told that the connection has ended.
	struct rdma_cm_id *peer_id;
	uint32_t peer_mailbox;
};

// A binding is a port of the connection manager that an id has taken.
struct binding {
	uint32_t mailbox;
	int node, device; // The device is -1 for all.
	struct sockaddr_in6 addr;
	struct rdma_cm_id *listener;
};

struct open_context {
	int port;
	uint32_t async;
};

struct shared {
	atomic_uint serial;
	int nodes, nics; // Both are 0 on a single host.
	ino_t namespaces[MAX_NODES];
	struct port ports[MAX_NODES * MAX_DEVICES];
	struct inside insides[MAX_NODES];
	atomic_int owners[TABLES][MAX_OBJECTS]; // Each is a process ID, or 0 for a free entry.
	struct open_context contexts[MAX_OBJECTS];
	atomic_int bindings_lock;
	uint32_t binding_keys[MAX_OBJECTS]; // A key combines the node, the port space, the address family and the port number.
	struct binding bindings[MAX_OBJECTS];
	struct region regions[MAX_OBJECTS];
	struct completion_queue cqs[MAX_OBJECTS];
	struct receive_queue receives[MAX_OBJECTS];
	struct queue_pair qps[MAX_OBJECTS];
};

// A cm_message is an event of the connection manager, on its way.
struct cm_message {
	struct rdma_cm_event event;
	struct cm_end from;
	struct sockaddr_storage to;
	struct path back; // A request carries the path that its answer must take.
	uint8_t data[256];
};

struct qp {
	struct ibv_qp public;
	struct ibv_qp_cap cap;
	bool signals_all;
	uint32_t posted;
	uint64_t posts, requests, signaled, inlined;
	uint8_t timeout, retries;
	int64_t checked_at;
	uint32_t checked_out, checked_back; // These are the largest packets that the last check has passed.
	uint32_t last_paced;
};

struct address_handle {
	struct ibv_ah public;
	struct path path;
	int checked_port;
	int64_t checked_at;
};

// shared.c
extern struct shared *nic;
extern int this_node, this_process;
static inline bool in_cluster(void) { return nic->nodes; }
static inline int port_of(int device) { return this_node * MAX_DEVICES + device; }
static inline int object_limit(void) { return in_cluster() ? MAX_OBJECTS : 4096; }
int64_t now(void);
void sleep_until(int64_t time);
uint32_t random_number(void);
bool is_alive(int process);
int setting(const char *name, int otherwise);
// trace appends a line to the file that MODELNIC_TRACE names.
void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
// A mailbox is a datagram socket that any process can post to by number.
int open_mailbox(uint32_t *number);
void post(uint32_t mailbox, const void *message, size_t size);
// claim gives the index of a free entry of a table, or 0.
uint32_t claim(enum table table);
static inline void release(enum table table, uint32_t index) { nic->owners[table][index] = 0; }
// release_abandoned frees the entries of processes that have ended, as the kernel does.
void release_abandoned(void);
void wait_for_lock(atomic_int *held);

#define MAKE(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type)))

static inline void *fail_with(int code)
{
	errno = code;
	return NULL;
}

static inline void lock(atomic_int *held)
{
	if (!atomic_compare_exchange_strong(held, &(int){ 0 }, this_process))
		wait_for_lock(held);
}

static inline void unlock(atomic_int *held) { atomic_store_explicit(held, 0, memory_order_release); }

// profile.c
extern struct profile profile;
static inline bool is_iwarp(void) { return profile.transport == IBV_TRANSPORT_IWARP; }
static inline bool is_ethernet(void) { return profile.link_layer == IBV_LINK_LAYER_ETHERNET; }

// port.c
void raise_port_event(int port, enum ibv_event_type type);
// refresh_port reads the port's cable in the cluster, reports any change of state, and returns the state.
enum ibv_port_state refresh_port(int port);
bool is_active(int port);
static inline int pkey_count(void) { return in_cluster() && !is_ethernet() ? 2 : 1; }
uint16_t pkey_of(int port, int index);
uint64_t guid_of(int port);
// default_gid gives the link-local GID of a port in the cluster.
struct in6_addr default_gid(int port);
// port_with_mac gives the port to which the lab gave that MAC address, or -1.
int port_with_mac(const uint8_t *mac);

// network.c
// enter_node moves the calling thread to a node's network namespace. leave_node takes its result, and moves the thread back.
int enter_node(int node);
void leave_node(int home);
struct in6_addr gid_from(const struct sockaddr *addr);
// addresses_of lists the addresses of a port's interface, with IPv4 first and without link-local ones. It returns their count.
int addresses_of(int port, struct in6_addr *list, int room);
bool has_address(int port, const struct in6_addr *addr);
struct interface {
	int index, mtu;
	uint8_t mac[6];
};
struct interface interface_of(int port);
// find_route sets the next hop to path->dest. If path->port is -1, it also chooses the port and the source.
// It returns 0 or an errno, which is ENODEV if the route leaves by an interface that is not a NIC's.
int find_route(struct path *path, struct in6_addr *next_hop);
// find_neighbour sets the MAC addresses of a path, and returns false if the next hop does not answer in time.
bool find_neighbour(struct path *path, const struct in6_addr *next_hop, int millis);

// wire.c
// carries reports whether a packet with that much payload reaches a port. On InfiniBand the receiver's P_Key must match.
bool carries(const struct path *path, int to, int pkey_index, uint32_t payload);

// path.c
// set_path fills in a path from the attributes of an address handle or a QP, and returns 0 or an errno.
int set_path(struct path *path, int port, const struct ibv_ah_attr *attr, uint32_t default_label);
bool datagram_arrives(uint32_t qp, struct ibv_ah *ah, uint32_t peer, uint32_t length);
// is_acknowledged reports whether a reliable QP gets an answer to a request before it runs out of retries.
bool is_acknowledged(struct qp *qp, uint32_t length, bool reads);
// pace waits until the ports have had time to move a request's data. end_pacing must follow the request.
void pace(struct qp *qp, int from, int to, uint32_t length, bool signaled);
void end_pacing(struct qp *qp);

// device.c
int port_of_context(struct ibv_context *context);
struct in6_addr gid_at(int port, int index);
struct ibv_device *device_numbered(int number);
uint32_t async_mailbox(struct ibv_context *context);
// device_with gives the device whose interface has an address, or -1.
int device_with(const struct sockaddr *addr);
bool same_host(const struct sockaddr *a, const struct sockaddr *b);
enum ibv_mtu active_mtu(int port);

// memory.c
// reach gives this process's view of bytes in any process, or NULL if the key does not allow the QP that access.
char *reach(uint32_t qp, uint32_t key, uint64_t addr, uint64_t length, uint32_t access);
// local_view is reach for a key that has been checked already.
char *local_view(uint32_t key, uint64_t addr);
// gpu_of gives the field gpu of a key's region.
int gpu_of(uint32_t key);
bool bind_window(uint32_t qp, const struct ibv_send_wr *wr);
bool invalidate(uint32_t qp, uint32_t key);
struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_mw(struct ibv_mw *mw);

// gpu.c
// find_gpu_memory gives 1 more than the number of the GPU that has all those bytes, or 0.
int find_gpu_memory(uint64_t addr, size_t length);
// pace_inside waits until the slow parts of a host have moved the data between a port and memory.
void pace_inside(int port, int gpu, uint32_t length, bool counts_nic);
// This file has the pages of this process that other processes can map, each at the offset that is its address.
extern int pages;

// cq.c
void complete(uint32_t cq, struct completion entry);
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out);
int req_notify_cq(struct ibv_cq *cq, int solicited);

// qp.c
// fail_qp moves a QP to its error state, which flushes its receives.
void fail_qp(uint32_t number);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
static inline int post_error(int code) { return profile.negates_errno ? -code : code; }

// work.c
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
