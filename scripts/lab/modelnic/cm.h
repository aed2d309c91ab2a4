// The parts of the connection manager that cm.c and cm_cluster.c share.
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
	uint32_t binding; // This is 0 until the id has taken a port.
	struct path path;
	atomic_bool destroyed;
	bool connected, unanswered, passive;
};

enum { REASON_NO_LISTENER = 8, REASON_CONSUMER = 28 };

static inline int refuse(int code)
{
	errno = code;
	return -1;
}

static inline struct id *inner(struct rdma_cm_id *id) { return (struct id *)id; }
static inline uint32_t mailbox_of(struct rdma_cm_id *id) { return ((struct channel *)id->channel)->mailbox; }
static inline uint16_t port_in(const struct sockaddr *addr) { return ntohs(((struct sockaddr_in *)addr)->sin_port); }
static inline int refusal_status(int reason) { return is_iwarp() ? -ECONNREFUSED : reason; }

// cm.c
bool is_wildcard(const struct sockaddr *addr);
int tell_self(struct rdma_cm_id *id, enum rdma_cm_event_type kind, int status);
// find_listener looks for a listener at the id's destination on a port, and makes that listener the id's peer.
bool find_listener(struct rdma_cm_id *id, int port);
uint32_t flow_label_of(struct rdma_cm_id *id);

// cm_cluster.c
int resolve_in_cluster(struct rdma_cm_id *id, struct sockaddr *source, int millis);
// set_flow completes the path of an id that is about to connect.
void set_flow(struct rdma_cm_id *id);
struct ibv_ah_attr route_of(struct rdma_cm_id *id);
void send_in_cluster(struct rdma_cm_id *id, const struct cm_message *message);
