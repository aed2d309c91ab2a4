// The life of queue pairs, and their receive queues.
#include "model.h"

static uint32_t create_receive_queue(uint32_t depth)
{
	uint32_t index = claim(RECEIVES);
	struct receive_queue *queue = &nic->receives[index];
	queue->head = queue->tail = 0;
	queue->depth = depth ?: 1;
	return index;
}

static int add_receives(struct receive_queue *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	lock(&queue->lock);
	for (; wr && queue->tail - queue->head < queue->depth && (uint32_t)wr->num_sge <= profile.sges; wr = wr->next) {
		struct receive *receive = &queue->ring[queue->tail++ % queue->depth];
		receive->id = wr->wr_id;
		receive->sges = wr->num_sge;
		memcpy(receive->sge, wr->sg_list, wr->num_sge * sizeof *receive->sge);
	}
	unlock(&queue->lock);
	*bad = wr;
	return wr ? post_error(ENOMEM) : 0;
}

void fail_qp(uint32_t number)
{
	struct queue_pair *pair = &nic->qps[number];
	struct receive_queue *queue = &nic->receives[pair->receives];
	lock(&queue->lock);
	pair->state = IBV_QPS_ERR;
	for (; !pair->shares_receives && queue->head != queue->tail; queue->head++) {
		struct ibv_wc wc = { .wr_id = queue->ring[queue->head % queue->depth].id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = number };
		complete(pair->recv_cq, (struct completion){ .wc = wc });
	}
	unlock(&queue->lock);
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct queue_pair *pair = &nic->qps[qp->qp_num];
	if (pair->state == IBV_QPS_ERR && profile.refuses_after_close) {
		*bad = wr;
		return post_error(EINVAL);
	}
	int result = add_receives(&nic->receives[pair->receives], wr, bad);
	if (pair->state == IBV_QPS_ERR)
		fail_qp(qp->qp_num);
	return result;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	if (!profile.has_srq)
		return fail_with(EOPNOTSUPP);
	if (init->attr.max_wr >= profile.depth || init->attr.max_sge >= profile.sges)
		return fail_with(EINVAL);
	uint32_t index = create_receive_queue(init->attr.max_wr);
	return index ? MAKE(struct ibv_srq, .context = pd->context, .pd = pd, .handle = index) : fail_with(ENOMEM);
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return add_receives(&nic->receives[srq->handle], wr, bad);
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	release(RECEIVES, srq->handle);
	free(srq);
	return 0;
}

static bool fits(const struct ibv_qp_cap *cap)
{
	if (cap->max_send_wr > profile.depth || cap->max_recv_wr > profile.depth || cap->max_inline_data > profile.inline_data ||
	    cap->max_send_sge > profile.sges || cap->max_recv_sge > profile.sges)
		return false;
	// Each request has room for a window bind, and then its SGEs or its inline data.
	uint32_t sges = 16 * cap->max_send_sge, data = 4 + cap->max_inline_data;
	uint32_t blocks = (192 + (sges > data ? sges : data) + 63) / 64;
	return !profile.counts_blocks || cap->max_send_wr * blocks <= profile.depth;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	bool is_datagram = init->qp_type == IBV_QPT_UD && !is_iwarp();
	if ((init->qp_type != IBV_QPT_RC && !is_datagram) || profile.transport == IBV_TRANSPORT_UNSPECIFIED)
		return fail_with(EOPNOTSUPP);
	if (!fits(&init->cap))
		return fail_with(EINVAL);
	uint32_t number = claim(QPS), receives = init->srq ? init->srq->handle : create_receive_queue(init->cap.max_recv_wr);
	if (!number || !receives)
		return fail_with(ENOMEM);
	struct qp *qp = MAKE(struct qp, .cap = init->cap, .signals_all = init->sq_sig_all, .retries = 7, .public = {
		.context = pd->context, .qp_context = init->qp_context, .pd = pd, .send_cq = init->send_cq, .recv_cq = init->recv_cq,
		.srq = init->srq, .qp_num = number, .qp_type = init->qp_type,
	});
	nic->qps[number] = (struct queue_pair){
		.is_datagram = is_datagram, .pd = pd->handle, .send_cq = init->send_cq->handle, .recv_cq = init->recv_cq->handle,
		.receives = receives, .shares_receives = init->srq, .async = async_mailbox(pd->context), .owner = &qp->public,
		.path.port = port_of_context(pd->context),
		.scatters_to_cqe = strcmp(profile.name, "mlx5") == 0 && setting("MLX5_SCATTER_TO_CQE", 1),
	};
	return &qp->public;
}

// This is the kernel's rdma_calc_flow_label, which a driver uses for a reliable QP whose route has no flow label.
static uint32_t label_of_qps(uint32_t own, uint32_t peer)
{
	uint64_t product = (uint64_t)own * peer;
	product ^= product >> 20;
	return (product ^ product >> 40) & IB_GRH_FLOWLABEL_MASK;
}

static int change_path(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	struct path *path = &nic->qps[qp->public.qp_num].path;
	if (mask & IBV_QP_PKEY_INDEX && attr->pkey_index >= pkey_count())
		return EINVAL;
	if (mask & IBV_QP_PKEY_INDEX)
		path->pkey_index = attr->pkey_index;
	if (mask & IBV_QP_TIMEOUT)
		qp->timeout = attr->timeout;
	if (mask & IBV_QP_RETRY_CNT)
		qp->retries = attr->retry_cnt;
	return mask & IBV_QP_AV ? set_path(path, path->port, &attr->ah_attr, label_of_qps(qp->public.qp_num, attr->dest_qp_num)) : 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct queue_pair *pair = &nic->qps[qp->qp_num];
	if ((mask & IBV_QP_MAX_QP_RD_ATOMIC && attr->max_rd_atomic > profile.reads) ||
	    (mask & IBV_QP_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > profile.reads))
		return EINVAL;
	int code = in_cluster() ? change_path((struct qp *)qp, attr, mask) : 0;
	if (code)
		return errno = code;
	if (mask & IBV_QP_QKEY)
		pair->qkey = attr->qkey;
	if (mask & IBV_QP_TIMEOUT)
		trace("timeout=%d", attr->timeout);
	if (mask & IBV_QP_RETRY_CNT)
		trace("retries=%d", attr->retry_cnt);
	if (mask & IBV_QP_DEST_QPN)
		pair->peer = attr->dest_qp_num % MAX_OBJECTS;
	if (mask & IBV_QP_PATH_MTU) {
		pair->mtu = attr->path_mtu;
		trace("path mtu=%d class=%d", 128 << attr->path_mtu, attr->ah_attr.grh.traffic_class);
	}
	if (mask & IBV_QP_AV && attr->ah_attr.is_global && attr->ah_attr.grh.flow_label)
		trace("flow of qp %u: port=%d class=%d", qp->qp_num, ibv_flow_label_to_udp_sport(attr->ah_attr.grh.flow_label),
		      attr->ah_attr.grh.traffic_class);
	if (!(mask & IBV_QP_STATE))
		return 0;
	pair->state = qp->state = attr->qp_state;
	if (attr->qp_state == IBV_QPS_ERR) {
		if (pair->connection_open && profile.resets_on_error)
			trace("reset a connection");
		fail_qp(qp->qp_num);
	}
	return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	struct queue_pair *pair = &nic->qps[qp->qp_num];
	*attr = (struct ibv_qp_attr){ .qp_state = pair->state, .path_mtu = pair->mtu, .cap = ((struct qp *)qp)->cap };
	*init = (struct ibv_qp_init_attr){ .cap = attr->cap, .qp_type = qp->qp_type };
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *public)
{
	struct qp *qp = (struct qp *)public;
	struct queue_pair *pair = &nic->qps[public->qp_num];
	if (getenv("MODELNIC_REPORT"))
		fprintf(stderr, "modelnic: posts=%lu requests=%lu signaled=%lu inline=%lu\n", qp->posts, qp->requests, qp->signaled, qp->inlined);
	pair->state = IBV_QPS_ERR;
	if (!pair->shares_receives)
		release(RECEIVES, pair->receives);
	release(QPS, public->qp_num);
	return 0;
}

// On a single host, a QP's number is all the address that a datagram needs.
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct path path = {};
	int code = in_cluster() ? set_path(&path, port_of_context(pd->context), attr, random_number() & IB_GRH_FLOWLABEL_MASK) : 0;
	if (code)
		return fail_with(code);
	return &MAKE(struct address_handle, .public = { .context = pd->context, .pd = pd }, .path = path)->public;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	free(ah);
	return 0;
}
