// Send queue work, which is done before its post returns.
#include "model.h"
#include <signal.h>

enum { LONGEST_IN_CQE = 32 };

// A job is one request of one QP.
struct job {
	const struct ibv_send_wr *wr;
	struct qp *sender;
	uint32_t qp, peer, length;
	bool signaled;
};

static int late_microseconds;

__attribute__((constructor)) static void read_settings(void) { late_microseconds = setting("MODELNIC_OUT_OF_ORDER", 0); }

// local gives the bytes of one of a request's elements. The CPU reads inline data at its own address, which for a GPU is a crash.
static char *local(const struct job *job, const struct ibv_sge *sge)
{
	bool is_inline = job->wr->send_flags & IBV_SEND_INLINE && job->wr->opcode != IBV_WR_RDMA_READ;
	return is_inline ? (char *)sge->addr : local_view(sge->lkey, sge->addr);
}

// arrived does to data what the host of a QP does on the way to memory.
static void arrived(uint32_t qp, uint32_t key, char *data, uint32_t length)
{
	int gpu = gpu_of(key);
	if (gpu && length && nic->insides[nic->qps[qp].path.port / MAX_DEVICES].gpus[gpu - 1].garbles)
		data[length / 2]++; // Unlike a flipped bit, this is not undone if the data comes back.
}

// violate ends the responder's QP, as a request that it must refuse does.
static enum ibv_wc_status violate(const struct job *job, enum ibv_wc_status status)
{
	struct queue_pair *peer = &nic->qps[job->peer];
	struct ibv_async_event event = { .element.qp = peer->owner, .event_type = IBV_EVENT_QP_ACCESS_ERR };
	post(peer->async, &event, sizeof event);
	fail_qp(job->peer);
	return status;
}

// pace_ends takes the time that the slow parts of both hosts need. A port that talks to itself moves the data once in each direction.
static void pace_ends(const struct job *job, uint32_t far_key, uint32_t length)
{
	int near = nic->qps[job->qp].path.port, far = nic->qps[job->peer].path.port;
	if (!nic->insides[near / MAX_DEVICES].has_slow_part && !nic->insides[far / MAX_DEVICES].has_slow_part)
		return;
	bool is_inline = job->wr->send_flags & IBV_SEND_INLINE;
	pace_inside(near, is_inline ? 0 : gpu_of(job->wr->sg_list->lkey), length, true);
	if (far != near || gpu_of(far_key))
		pace_inside(far, gpu_of(far_key), length, far != near);
}

// scatter leaves the first bytes of the receive as they are.
static enum ibv_wc_status scatter(const struct job *job, const struct receive *receive, uint32_t written)
{
	uint32_t room = 0;
	const struct ibv_sge *sink = receive->sge;
	for (int i = 0; i < receive->sges; i++)
		room += sink[i].length;
	if (written + job->length > room)
		return IBV_WC_LOC_LEN_ERR;
	for (const struct ibv_sge *source = job->wr->sg_list; source < job->wr->sg_list + job->wr->num_sge; source++) {
		for (uint32_t read = 0, step; read < source->length; read += step, written += step) {
			for (; written >= sink->length; sink++)
				written -= sink->length;
			step = source->length - read < sink->length - written ? source->length - read : sink->length - written;
			char *into = reach(job->peer, sink->lkey, sink->addr + written, step, IBV_ACCESS_LOCAL_WRITE);
			if (!into)
				return IBV_WC_LOC_PROT_ERR;
			if (job->length <= LONGEST_IN_CQE && nic->qps[job->peer].scatters_to_cqe && gpu_of(sink->lkey))
				kill(nic->owners[QPS][job->peer], SIGSEGV);
			memcpy(into, local(job, source) + read, step);
			arrived(job->peer, sink->lkey, into, step);
			pace_ends(job, sink->lkey, step);
		}
	}
	return IBV_WC_SUCCESS;
}

// lock_with_receive waits for the peer to have a receive, as endless RNR retries would, but for 5 s. iWARP has no such wait.
static bool lock_with_receive(const struct job *job, struct receive_queue *queue)
{
	for (int tries = 0;; tries++) {
		lock(&queue->lock);
		if (queue->head != queue->tail)
			return true;
		unlock(&queue->lock);
		if (tries == 50000 || is_iwarp() || nic->qps[job->qp].is_datagram || nic->qps[job->peer].state == IBV_QPS_ERR)
			return false;
		usleep(100);
	}
}

// deliver completes the peer's oldest receive.
static enum ibv_wc_status deliver(const struct job *job)
{
	const struct ibv_send_wr *wr = job->wr;
	struct queue_pair *peer = &nic->qps[job->peer];
	struct receive_queue *queue = &nic->receives[peer->receives];
	if (!lock_with_receive(job, queue)) {
		if (peer->state == IBV_QPS_ERR)
			return IBV_WC_RETRY_EXC_ERR;
		return is_iwarp() ? violate(job, IBV_WC_REM_INV_REQ_ERR) : IBV_WC_RNR_RETRY_EXC_ERR;
	}
	struct receive *receive = &queue->ring[queue->head++ % queue->depth];
	struct ibv_wc wc = { .wr_id = receive->id, .opcode = IBV_WC_RECV, .byte_len = job->length, .qp_num = job->peer };
	uint32_t header = peer->is_datagram ? sizeof(struct ibv_grh) : 0;
	wc.byte_len += header;
	wc.src_qp = job->qp;
	if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
	else
		wc.status = scatter(job, receive, header);
	if (wr->opcode == IBV_WR_SEND_WITH_INV) {
		wc.wc_flags = IBV_WC_WITH_INV;
		wc.invalidated_rkey = wr->invalidate_rkey;
		if (!wc.status && !invalidate(job->peer, wr->invalidate_rkey))
			wc.status = IBV_WC_LOC_ACCESS_ERR;
	} else if (wr->opcode != IBV_WR_SEND) {
		wc.wc_flags = IBV_WC_WITH_IMM;
		wc.imm_data = wr->imm_data;
	}
	complete(peer->recv_cq, (struct completion){ .wc = wc });
	unlock(&queue->lock);
	if (wc.status)
		fail_qp(job->peer);
	return wc.status ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS;
}

static void place(char *target, const char *source, uint32_t length)
{
	if (late_microseconds && length > 1) { // as adaptive routing may
		target[length - 1] = source[length - 1];
		usleep(late_microseconds);
	}
	memcpy(target, source, length);
}

static enum ibv_wc_status copy(const struct job *job, bool reads)
{
	const struct ibv_send_wr *wr = job->wr;
	if (job->length == 0)
		return IBV_WC_SUCCESS;
	char *remote = reach(job->peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, job->length,
			     reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
	if (!remote)
		return violate(job, IBV_WC_REM_ACCESS_ERR);
	for (const struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++) {
		if (reads)
			memcpy(local(job, sge), remote, sge->length);
		else
			place(remote, local(job, sge), sge->length);
		if (reads)
			arrived(job->qp, sge->lkey, local(job, sge), sge->length);
		else
			arrived(job->peer, wr->wr.rdma.rkey, remote, sge->length);
		remote += sge->length;
	}
	pace_ends(job, wr->wr.rdma.rkey, job->length);
	return IBV_WC_SUCCESS;
}

static enum ibv_wc_status change_word(const struct job *job)
{
	const struct ibv_send_wr *wr = job->wr;
	_Atomic uint64_t *word = (void *)reach(job->peer, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC);
	uint64_t original = wr->wr.atomic.compare_add;
	if (!word)
		return violate(job, IBV_WC_REM_ACCESS_ERR);
	if (job->length != 8 || wr->wr.atomic.remote_addr % 8)
		return violate(job, IBV_WC_REM_INV_REQ_ERR);
	if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		original = atomic_fetch_add(word, original);
	else
		atomic_compare_exchange_strong(word, &original, wr->wr.atomic.swap);
	memcpy(local(job, wr->sg_list), &original, 8);
	return IBV_WC_SUCCESS;
}

static bool may_use_local_memory(const struct job *job)
{
	const struct ibv_send_wr *wr = job->wr;
	uint32_t access = 0;
	if (wr->opcode == IBV_WR_RDMA_READ) // whose data comes as a Write does, on iWARP
		access = IBV_ACCESS_LOCAL_WRITE | (is_iwarp() ? IBV_ACCESS_REMOTE_WRITE : 0);
	else if (wr->send_flags & IBV_SEND_INLINE)
		return true;
	for (const struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++)
		if (!reach(job->qp, sge->lkey, sge->addr, sge->length, access))
			return false;
	return true;
}

// crosses_network reports whether a request in the cluster reaches its peer, and takes the time that the request needs.
static bool crosses_network(const struct job *job)
{
	const struct queue_pair *own = &nic->qps[job->qp];
	bool reads = job->wr->opcode == IBV_WR_RDMA_READ;
	bool arrives = own->is_datagram ? datagram_arrives(job->qp, job->wr->wr.ud.ah, job->peer, job->length) :
					  is_acknowledged(job->sender, job->length, reads);
	int near = own->path.port, far = nic->qps[job->peer].path.port;
	if (arrives)
		pace(job->sender, reads ? far : near, reads ? near : far, job->length, job->signaled);
	return arrives;
}

static enum ibv_wc_status perform(const struct job *job, enum ibv_wc_opcode *done)
{
	const struct ibv_send_wr *wr = job->wr;
	if (nic->qps[job->qp].state == IBV_QPS_ERR)
		return IBV_WC_WR_FLUSH_ERR;
	if (!may_use_local_memory(job))
		return IBV_WC_LOC_PROT_ERR;
	if (wr->opcode == IBV_WR_BIND_MW) {
		*done = IBV_WC_BIND_MW;
		return bind_window(job->qp, wr) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
	}
	if (wr->opcode == IBV_WR_LOCAL_INV) {
		*done = IBV_WC_LOCAL_INV;
		return invalidate(job->qp, wr->invalidate_rkey) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
	}
	if (nic->qps[job->qp].is_datagram) { // whose sender learns nothing of its fate
		*done = IBV_WC_SEND;
		if (in_cluster() && job->length > 128u << IBV_MTU_4096)
			return IBV_WC_LOC_LEN_ERR;
		bool is_expected = nic->qps[job->peer].is_datagram && nic->qps[job->peer].qkey == wr->wr.ud.remote_qkey;
		if (is_expected && (!in_cluster() || crosses_network(job)))
			deliver(job);
		return IBV_WC_SUCCESS;
	}
	// A QP in the error state acknowledges nothing, so the sender runs out of retries.
	if (nic->qps[job->peer].state == IBV_QPS_ERR || (in_cluster() && !crosses_network(job)))
		return IBV_WC_RETRY_EXC_ERR;

	switch (wr->opcode) {
	case IBV_WR_SEND:
	case IBV_WR_SEND_WITH_IMM:
	case IBV_WR_SEND_WITH_INV:
		*done = IBV_WC_SEND;
		return deliver(job);
	case IBV_WR_RDMA_WRITE:
		*done = IBV_WC_RDMA_WRITE;
		return copy(job, false);
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		*done = IBV_WC_RDMA_WRITE;
		return copy(job, false) ?: deliver(job);
	case IBV_WR_RDMA_READ:
		*done = IBV_WC_RDMA_READ;
		return copy(job, true);
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		*done = IBV_WC_FETCH_ADD;
		return change_word(job);
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		*done = IBV_WC_COMP_SWAP;
		return change_word(job);
	default:
		return IBV_WC_LOC_QP_OP_ERR;
	}
}

// refusal gives the errno with which the library turns a request away, or 0.
static int refusal(const struct qp *qp, const struct queue_pair *pair, const struct job *job)
{
	const struct ibv_send_wr *wr = job->wr;
	if (pair->state < IBV_QPS_RTS || (profile.refuses_after_close && pair->state == IBV_QPS_ERR))
		return EINVAL;
	if (wr->opcode >= IBV_WR_LOCAL_INV && !(wr->opcode == IBV_WR_SEND_WITH_INV ? profile.sends_invalidate : profile.has_windows))
		return EINVAL;
	if (qp->posted - pair->retired >= qp->cap.max_send_wr || (uint32_t)wr->num_sge > qp->cap.max_send_sge)
		return ENOMEM;
	return wr->send_flags & IBV_SEND_INLINE && job->length > qp->cap.max_inline_data ? ENOMEM : 0;
}

int post_send(struct ibv_qp *public, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)public;
	struct queue_pair *pair = &nic->qps[public->qp_num];
	qp->posts++;
	for (; wr; wr = wr->next) {
		bool signaled = qp->signals_all || wr->send_flags & IBV_SEND_SIGNALED;
		uint32_t peer = pair->is_datagram ? wr->wr.ud.remote_qpn % MAX_OBJECTS : pair->peer;
		struct job job = { .wr = wr, .sender = qp, .qp = public->qp_num, .peer = peer, .signaled = signaled };
		for (int i = 0; i < wr->num_sge; i++)
			job.length += wr->sg_list[i].length;
		int code = refusal(qp, pair, &job);
		if (code) {
			*bad = wr;
			return post_error(code);
		}
		qp->posted++;
		qp->requests++;
		qp->signaled += signaled;
		qp->inlined += !!(wr->send_flags & IBV_SEND_INLINE);

		enum ibv_wc_opcode done = 0;
		enum ibv_wc_status status = perform(&job, &done);
		if (qp->last_paced == qp->posted)
			end_pacing(qp);
		if (signaled || status) {
			struct ibv_wc wc = { .wr_id = wr->wr_id, .status = status, .opcode = done, .byte_len = job.length, .qp_num = job.qp };
			complete(pair->send_cq, (struct completion){ .wc = wc, .retires = qp->posted });
		}
		if (status)
			fail_qp(job.qp);
	}
	return 0;
}
