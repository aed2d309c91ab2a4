// Completion queues and their channels.
#include "model.h"

struct channel {
	struct ibv_comp_channel public;
	uint32_t mailbox;
};

void complete(uint32_t number, struct completion entry)
{
	struct completion_queue *cq = &nic->cqs[number];
	lock(&cq->lock);
	uint32_t tail = cq->tail;
	bool full = tail - cq->head > cq->mask, overruns = full && !cq->overran;
	if (full) {
		cq->overran = true;
	} else {
		cq->ring[tail & cq->mask] = entry;
		atomic_store_explicit(&cq->tail, tail + 1, memory_order_release);
	}
	bool wakes = cq->armed && atomic_exchange(&cq->armed, 0);
	unlock(&cq->lock);
	if (wakes)
		post(cq->channel, &cq->owner, sizeof cq->owner);
	if (overruns) {
		fputs("modelnic: a CQ overran\n", stderr);
		struct ibv_async_event event = { .element.cq = cq->owner, .event_type = IBV_EVENT_CQ_ERR };
		post(cq->async, &event, sizeof event);
	}
}

int poll_cq(struct ibv_cq *public, int room, struct ibv_wc *out)
{
	struct completion_queue *cq = &nic->cqs[public->handle];
	uint32_t head = cq->head, tail = cq->tail;
	int count = 0;
	for (; count < room && head != tail; head++) {
		struct completion *entry = &cq->ring[head & cq->mask];
		if (entry->retires)
			nic->qps[entry->wc.qp_num].retired = entry->retires;
		out[count++] = entry->wc;
	}
	if (count)
		atomic_store_explicit(&cq->head, head, memory_order_release);
	return count;
}

int req_notify_cq(struct ibv_cq *public, int solicited)
{
	struct completion_queue *cq = &nic->cqs[public->handle];
	lock(&cq->lock);
	cq->armed = 1;
	unlock(&cq->lock);
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context, struct ibv_comp_channel *channel, int vector)
{
	uint32_t index = depth < MAX_CQ_DEPTH && vector < context->num_comp_vectors ? claim(CQS) : 0;
	if (!index)
		return fail_with(EINVAL);
	trace("create cq vector=%d", vector);
	struct completion_queue *cq = &nic->cqs[index];
	cq->head = cq->tail = cq->armed = cq->overran = 0;
	cq->mask = (2u << (31 - __builtin_clz(depth | 1))) - 1;
	cq->channel = channel ? ((struct channel *)channel)->mailbox : 0;
	cq->async = async_mailbox(context);
	cq->owner = MAKE(struct ibv_cq, .context = context, .channel = channel, .cq_context = cq_context, .handle = index, .cqe = cq->mask);
	return cq->owner;
}

int ibv_resize_cq(struct ibv_cq *cq, int depth) { return EOPNOTSUPP; }

// Here and elsewhere an object is not freed, since an event may still point at it.
int ibv_destroy_cq(struct ibv_cq *cq)
{
	release(CQS, cq->handle);
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct channel *channel = MAKE(struct channel, .public.context = context);
	channel->public.fd = open_mailbox(&channel->mailbox);
	return &channel->public;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	if (read(channel->fd, cq, sizeof *cq) < 0)
		return -1;
	*cq_context = (*cq)->cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
