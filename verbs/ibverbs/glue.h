// What cgo cannot reach: macros and unions. Also each pair of calls that would otherwise cross
// into C twice. An int result is 0 or a positive errno, unless its comment says otherwise.
#pragma once
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include "library.h"

// ibv_* calls return an errno, which siw negates. Some return -1 and set errno instead.
static inline int krp_code(int result) { return result == -1 ? errno : abs(result); }

// Before rdma-core 28 there are no optional rights, such as relaxed ordering. A region works without them.
static inline struct ibv_mr *krp_reg_mr(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access)
{
	if (!krp_library.ibv_reg_mr_iova2_pointer)
		return ibv_reg_mr(pd, (void *)addr, length, access & ~IBV_ACCESS_OPTIONAL_RANGE);
	return ibv_reg_mr_iova2(pd, (void *)addr, length, addr, access);
}

// Before rdma-core 34 there is no dma-buf.
static inline struct ibv_mr *krp_reg_dmabuf(struct ibv_pd *pd, int fd, uint64_t offset, size_t length, uint64_t addr, unsigned access)
{
	if (krp_library.ibv_reg_dmabuf_mr_pointer)
		return ibv_reg_dmabuf_mr(pd, offset, length, addr, fd, access);
	errno = EOPNOTSUPP;
	return NULL;
}

// The exported function fills the fields up to flags, and no later field is used.
static inline int krp_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr)
{
	*attr = (struct ibv_port_attr){};
	return ibv_query_port(context, port, (struct _compat_ibv_port_attr *)attr);
}

// Before rdma-core 30 a device has no index. A device that is replaced by another of the same name is then noticed only by its events.
static inline int krp_device_index(struct ibv_device *device)
{
	return krp_library.ibv_get_device_index_pointer ? ibv_get_device_index(device) : -1;
}

// A krp_work is a work request with no union and no pointer. Its SGEs follow those of the one before.
struct krp_work {
	uint64_t id, remote_addr, compare_add, swap;
	// With an ah, remote_addr and key are the QPN and the Q_Key.
	uintptr_t mw, mr, ah;
	uint32_t opcode, flags, key, access, sges, immediate;
};

struct krp_posted {
	int count, code;
};

// krp_build_sends makes a list in wrs.
static inline void krp_build_sends(struct krp_work *work, int count, struct ibv_sge *sges, struct ibv_send_wr *wrs)
{
	for (int i = 0; i < count; sges += work[i++].sges) {
		struct ibv_send_wr *wr = &wrs[i];
		*wr = (struct ibv_send_wr){
			.wr_id = work[i].id, .next = i + 1 < count ? wr + 1 : NULL,
			.sg_list = sges, .num_sge = work[i].sges, .opcode = work[i].opcode, .send_flags = work[i].flags,
			.invalidate_rkey = work[i].key, .wr.rdma = { work[i].remote_addr, work[i].key },
		};
		if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM || wr->opcode == IBV_WR_SEND_WITH_IMM)
			wr->imm_data = work[i].immediate;
		if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
			wr->wr.atomic = (typeof(wr->wr.atomic)){ work[i].remote_addr, work[i].compare_add, work[i].swap, work[i].key };
		if (work[i].ah)
			wr->wr.ud = (typeof(wr->wr.ud)){ (struct ibv_ah *)work[i].ah, work[i].remote_addr, work[i].key };
		if (wr->opcode == IBV_WR_BIND_MW) {
			wr->num_sge = wr->invalidate_rkey = 0; // rxe insists
			wr->bind_mw.mw = (struct ibv_mw *)work[i].mw;
			wr->bind_mw.rkey = work[i].key;
			wr->bind_mw.bind_info = (struct ibv_mw_bind_info){
				(struct ibv_mr *)work[i].mr, sges->addr, sges->length, work[i].access
			};
		}
	}
}

static inline struct krp_posted krp_post_send(struct ibv_qp *qp, struct krp_work *work, int count,
					      struct ibv_sge *sges, struct ibv_send_wr *wrs)
{
	krp_build_sends(work, count, sges, wrs);
	struct ibv_send_wr *bad = NULL;
	struct krp_posted posted = { count, krp_code(ibv_post_send(qp, wrs, &bad)) };
	if (posted.code)
		posted.count = bad ? bad - wrs : 0;
	// The library leaves this to its caller, and the next bind fails without it.
	for (int i = 0; i < posted.count; i++)
		if (wrs[i].opcode == IBV_WR_BIND_MW)
			wrs[i].bind_mw.mw->rkey = work[i].key;
	return posted;
}

// krp_post_recv posts to srq if there is one.
static inline struct krp_posted krp_post_recv(struct ibv_qp *qp, struct ibv_srq *srq, struct krp_work *work, int count,
					      struct ibv_sge *sges, struct ibv_recv_wr *wrs)
{
	for (int i = 0; i < count; sges += work[i++].sges)
		wrs[i] = (struct ibv_recv_wr){ work[i].id, i + 1 < count ? &wrs[i + 1] : NULL, sges, work[i].sges };
	struct ibv_recv_wr *bad = NULL;
	struct krp_posted posted = { count, krp_code(srq ? ibv_post_srq_recv(srq, wrs, &bad) : ibv_post_recv(qp, wrs, &bad)) };
	if (posted.code)
		posted.count = bad ? bad - wrs : 0;
	return posted;
}

// krp_post_empty_write needs no buffer, and no key that the peer knows.
static inline int krp_post_empty_write(struct ibv_qp *qp, uint64_t id, unsigned flags)
{
	struct ibv_send_wr wr = { .wr_id = id, .opcode = IBV_WR_RDMA_WRITE, .send_flags = flags, .wr.rdma.rkey = 1 }, *bad;
	return krp_code(ibv_post_send(qp, &wr, &bad));
}

// Destroying an object waits until its events are acknowledged, so each of the three getters
// copies its event and acknowledges it at once. They give EAGAIN when there is none.

static inline int krp_next_cq_event(struct ibv_comp_channel *channel, uintptr_t *which)
{
	struct ibv_cq *cq;
	void *context;
	if (ibv_get_cq_event(channel, &cq, &context))
		return errno;
	*which = (uintptr_t)cq;
	ibv_ack_cq_events(cq, 1);
	return 0;
}

struct krp_async_event {
	enum ibv_event_type type;
	uint32_t qp, port;
	uintptr_t cq;
};

static inline int krp_next_async_event(struct ibv_context *context, struct krp_async_event *out)
{
	struct ibv_async_event event;
	if (ibv_get_async_event(context, &event))
		return errno;
	*out = (struct krp_async_event){ .type = event.event_type };
	switch (event.event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
		out->qp = event.element.qp->qp_num;
		break;
	case IBV_EVENT_CQ_ERR:
		out->cq = (uintptr_t)event.element.cq;
		break;
	case IBV_EVENT_PORT_ERR:
		out->port = event.element.port_num;
		break;
	default:
		break;
	}
	ibv_ack_async_event(&event);
	return 0;
}

// An id's context is a serial number, because its address may be reused while an event is on its way.
struct krp_cm_event {
	enum rdma_cm_event_type type;
	int status;
	uintptr_t serial;
	struct rdma_cm_id *child; // of a connect request, whose serial is the listener's
	uint8_t ird, ord, data_len, data[256];
	// These tell a datagram QP where to send.
	struct ibv_ah_attr ah;
	uint32_t qpn, qkey;
};

static inline int krp_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, uintptr_t serial, enum rdma_port_space space)
{
	return rdma_create_id(channel, id, (void *)serial, space) ? errno : 0;
}

static inline void krp_set_serial(struct rdma_cm_id *id, uintptr_t serial) { id->context = (void *)serial; }

static inline int krp_next_cm_event(struct rdma_event_channel *channel, struct krp_cm_event *out)
{
	struct rdma_cm_event *event;
	if (rdma_get_cm_event(channel, &event))
		return errno;
	struct rdma_conn_param *conn = &event->param.conn;
	*out = (struct krp_cm_event){
		.type = event->event, .status = event->status, .serial = (uintptr_t)event->id->context,
		.child = event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? event->id : NULL,
		.ird = conn->responder_resources, .ord = conn->initiator_depth,
		.data_len = conn->private_data ? conn->private_data_len : 0,
		.ah = event->param.ud.ah_attr, .qpn = event->param.ud.qp_num, .qkey = event->param.ud.qkey,
	};
	if (out->data_len)
		memcpy(out->data, conn->private_data, out->data_len);
	rdma_ack_cm_event(event);
	return 0;
}

enum { KRP_RNR_TIMER = 12 }; // 0.64 ms, where the default is 655 ms

// A krp_connection is what to change in the handshake's attributes. A negative value stays as it is.
struct krp_connection {
	int ird, ord, mtu, tos, service_level, flow_label, retries, timeout;
};

static inline void krp_change_route(struct ibv_ah_attr *route, struct krp_connection change)
{
	if (change.tos >= 0)
		route->grh.traffic_class = change.tos;
	if (change.service_level >= 0)
		route->sl = change.service_level;
	if (change.flow_label >= 0)
		route->grh.flow_label = change.flow_label;
}

// A krp_path is what the handshake has agreed, or zeros on iWARP.
struct krp_path {
	int mtu;
	struct ibv_ah_attr route;
};

// krp_path_of gives the route with the same changes that krp_advance makes.
static inline struct krp_path krp_path_of(struct rdma_cm_id *id, struct krp_connection change)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
	int mask;
	if (rdma_init_qp_attr(id, &attr, &mask) || !(mask & IBV_QP_PATH_MTU))
		return (struct krp_path){};
	if (!attr.ah_attr.is_global)
		return (struct krp_path){ 128 << attr.path_mtu };
	krp_change_route(&attr.ah_attr, change);
	return (struct krp_path){ 128 << attr.path_mtu, attr.ah_attr };
}

// krp_advance takes a QP that the id does not own to ready-to-send, as librdmacm does one that it does.
static inline int krp_advance(struct rdma_cm_id *id, struct ibv_qp *qp, struct krp_connection change)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state };
		int mask, result;
		if (rdma_init_qp_attr(id, &attr, &mask))
			return errno;
		if (change.ird >= 0)
			attr.max_dest_rd_atomic = change.ird;
		if (change.ord >= 0)
			attr.max_rd_atomic = change.ord;
		if (change.mtu >= 0)
			attr.path_mtu = __builtin_ctz(change.mtu) - 7;
		krp_change_route(&attr.ah_attr, change);
		if (change.retries >= 0)
			attr.retry_cnt = change.retries;
		if (change.timeout >= 0)
			attr.timeout = change.timeout;
		attr.min_rnr_timer = KRP_RNR_TIMER;
		if ((result = ibv_modify_qp(qp, &attr, mask)))
			return krp_code(result);
	}
	return 0;
}

// krp_handshake accepts if passive, and otherwise connects. An RNR count of 7 means forever.
//
// It holds signals off, since Go's runtime sends its own. One would make siw close its TCP connection
// and start again, and a siw listener frees itself if a connection closes before it is accepted.
static inline int krp_handshake(struct rdma_cm_id *id, struct ibv_qp *qp, int passive, int ird, int ord,
				const void *data, int data_len)
{
	struct rdma_conn_param param = {
		.private_data = data, .private_data_len = data_len, .responder_resources = ird, .initiator_depth = ord,
		.retry_count = 7, .rnr_retry_count = 7, .srq = qp->srq != NULL, .qp_num = qp->qp_num,
	};
	sigset_t held, before;
	sigfillset(&held);
	sigdelset(&held, SIGSEGV); // so that a crash is still reported
	pthread_sigmask(SIG_BLOCK, &held, &before);
	int code = (passive ? rdma_accept(id, &param) : rdma_connect(id, &param)) ? errno : 0;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return code;
}
