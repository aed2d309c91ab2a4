// A model NIC: a library that takes the place of libibverbs and librdmacm, and does each request
// inside its post, with memcpy. The processes that use it share tables in one mapped file, and tell
// each other of events through datagram sockets.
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
#include <unistd.h>

// What these headers declare is all that the library exports.
#pragma GCC visibility push(default)
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#pragma GCC visibility pop

enum { MAX_DEVICES = 8, MAX_OBJECTS = 4096, MAX_DEPTH = 32768, MAX_CQ_DEPTH = 1 << 18, MAX_SGES = 30 };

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
	atomic_int used, windows;
	int pid, fd;
	uint32_t key, pd, access;
	uint64_t addr, length;
	bool is_window;
	uint32_t parent, qp; // of a window, while it is bound
	uint64_t serial;     // of the MR whose memory it is
};

struct completion {
	struct ibv_wc wc;
	uint32_t retires; // the requests of its QP, up to this one, whose places it frees
};

struct completion_queue {
	atomic_int used, lock, armed;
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
	atomic_int used, lock;
	uint32_t depth, head, tail;
	struct receive ring[MAX_DEPTH];
};

struct queue_pair {
	atomic_int used, state;
	uint32_t peer, pd, send_cq, recv_cq, receives, retired, async, mtu, qkey;
	bool is_datagram, shares_receives, connection_open;
	struct ibv_qp *owner;
};

// A binding is a port of the connection manager that an id has taken.
struct binding {
	atomic_uint mailbox;
	int device; // or -1 for all
	struct sockaddr_in6 addr;
	struct rdma_cm_id *listener;
};

struct open_context {
	atomic_int used;
	int device;
	uint32_t async;
};

struct shared {
	atomic_uint serial;
	struct { atomic_bool removed, down; atomic_int generation; } devices[MAX_DEVICES];
	struct open_context contexts[MAX_OBJECTS];
	struct binding bindings[4][65536]; // IPv4 and IPv6, for connections and then for datagrams
	struct region regions[MAX_OBJECTS];
	struct completion_queue cqs[MAX_OBJECTS];
	struct receive_queue receives[MAX_OBJECTS];
	struct queue_pair qps[MAX_OBJECTS];
};

// A cm_message is an event of the connection manager, on its way.
struct cm_end {
	uint32_t mailbox, qp, mtu, tos;
	struct rdma_cm_id *id;
	struct sockaddr_storage addr;
};
struct cm_message {
	struct rdma_cm_event event;
	struct cm_end from;
	struct sockaddr_storage to;
	uint8_t data[256];
};

struct qp {
	struct ibv_qp public;
	struct ibv_qp_cap cap;
	bool signals_all;
	uint32_t posted;
	uint64_t posts, requests, signaled, inlined;
};

// shared.c
extern struct shared *nic;
int setting(const char *name, int otherwise);
// trace appends a line to the file that MODELNIC_TRACE names.
void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
// A mailbox is a datagram socket that any process can post to by number.
int open_mailbox(uint32_t *number);
void post(uint32_t mailbox, const void *message, size_t size);
// CLAIM gives the index of a free entry of a table, or 0.
#define CLAIM(table) claim(&(table)[0].used, sizeof (table)[0])
uint32_t claim(atomic_int *first, size_t stride);

#define MAKE(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type)))

static inline void *fail_with(int code)
{
	errno = code;
	return NULL;
}

static inline void lock(atomic_int *held)
{
	while (atomic_exchange_explicit(held, 1, memory_order_acquire))
		sched_yield();
}

static inline void unlock(atomic_int *held) { atomic_store_explicit(held, 0, memory_order_release); }

// profile.c
extern struct profile profile;
static inline bool is_iwarp(void) { return profile.transport == IBV_TRANSPORT_IWARP; }

// device.c
struct ibv_device *device_numbered(int number);
uint32_t async_mailbox(struct ibv_context *context);
// device_with gives the device whose interface has an address, or -1.
int device_with(const struct sockaddr *addr);
bool same_host(const struct sockaddr *a, const struct sockaddr *b);
enum ibv_mtu active_mtu(void);

// memory.c
// reach gives this process's view of bytes in any process, or NULL if the key does not allow the QP that access.
char *reach(uint32_t qp, uint32_t key, uint64_t addr, uint64_t length, uint32_t access);
bool bind_window(uint32_t qp, const struct ibv_send_wr *wr);
bool invalidate(uint32_t qp, uint32_t key);
struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_mw(struct ibv_mw *mw);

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
