// The inside of a loop.Loop: it posts requests that are ready, polls, and reads the clock. It knows no test.
#include <stdbool.h>
#include <time.h>
#include "glue.h"

enum { KRP_LOOP_POLL = 16, KRP_LOOP_TIMES = 4096 };

// The ID of a loop's request has this bit, and the number of repetitions that its completion proves.
#define KRP_LOOP_ID (1ull << 63)

struct krp_loop {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	// A stream's requests are a ring, of which next is the one to post. Those of a timed loop are a list.
	struct ibv_send_wr *requests;
	uint32_t count, next, depth, signal_every;
	// These are set for an echo.
	uint8_t *watched, *first, *last, offset;
	bool responds;
	bool times_posts;

	uint64_t started, completed, done, profiled;
	int64_t deadline, began, posted;
	int64_t posting, waiting, last_poll;

	// What a step has met. The caller empties them.
	int post_error, others, timed;
	bool poll_failed;
	struct ibv_wc other[KRP_LOOP_POLL];
	int64_t times[KRP_LOOP_TIMES], posts[KRP_LOOP_TIMES];
};

static inline int64_t krp_now(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// A krp_wait bounds a spin. It reads the clock seldom, and never in a wait as short as a NIC's round trip.
struct krp_wait {
	int64_t patience, since;
	uint32_t turns;
};

static inline bool krp_gives_up(struct krp_wait *wait)
{
	if (wait->patience == 0)
		return true;
	if (++wait->turns % 1024)
		return false;
	int64_t now = krp_now();
	if (wait->turns == 1024)
		wait->since = now;
	return now - wait->since >= wait->patience;
}

static inline bool krp_loop_post(struct krp_loop *loop, struct ibv_send_wr *first, uint32_t repetitions)
{
	struct ibv_send_wr *bad;
	bool profiles = loop->started < loop->profiled;
	int64_t start = profiles ? krp_now() : 0;
	loop->post_error = krp_code(ibv_post_send(loop->qp, first, &bad));
	if (profiles)
		loop->posting += krp_now() - start;
	loop->started += repetitions; // what has not been posted is flushed
	return !loop->post_error;
}

// krp_loop_reap waits for completions, and reports whether there were some and all were the loop's good ones.
static inline bool krp_loop_reap(struct krp_loop *loop, int room, int64_t patience)
{
	struct ibv_wc polled[KRP_LOOP_POLL];
	struct krp_wait wait = { patience };
	bool profiles = loop->completed < loop->profiled;
	int64_t first = profiles ? krp_now() : 0, last = first;
	int count;
	while (!(count = ibv_poll_cq(loop->cq, room, polled)) && !krp_gives_up(&wait))
		last = profiles ? krp_now() : 0;
	if (profiles) {
		int64_t end = krp_now();
		loop->waiting += end - first;
		loop->last_poll += count ? end - last : 0;
	}
	loop->poll_failed = count < 0;
	for (struct ibv_wc *wc = polled; wc < polled + count; wc++) {
		if (wc->wr_id & KRP_LOOP_ID && wc->status == IBV_WC_SUCCESS && wc->qp_num == loop->qp->qp_num)
			loop->completed = wc->wr_id & ~KRP_LOOP_ID;
		else
			loop->other[loop->others++] = *wc;
	}
	return count > 0 && !loop->others;
}

// krp_loop_mark asks for the completions of the next count requests of the ring, or takes that back. It returns the last.
static inline struct ibv_send_wr *krp_loop_mark(struct krp_loop *loop, uint32_t count, uint64_t started, bool signaled)
{
	for (uint32_t covered = loop->signal_every;; covered += loop->signal_every) {
		if (covered > count)
			covered = count;
		uint32_t at = loop->next + covered - 1;
		struct ibv_send_wr *wr = &loop->requests[at < loop->count ? at : at - loop->count];
		wr->wr_id = KRP_LOOP_ID | (started + covered);
		wr->send_flags = signaled ? wr->send_flags | IBV_SEND_SIGNALED : wr->send_flags & ~IBV_SEND_SIGNALED;
		if (covered == count)
			return wr;
	}
}

static inline bool krp_loop_post_list(struct krp_loop *loop, uint32_t count)
{
	uint64_t started = loop->started;
	struct ibv_send_wr *last = krp_loop_mark(loop, count, started, true), *following = last->next;
	last->next = NULL;
	bool posted = krp_loop_post(loop, &loop->requests[loop->next], count);
	last->next = following;
	krp_loop_mark(loop, count, started, false);
	loop->next = following - loop->requests;
	return posted;
}

static inline void krp_loop_stream(struct krp_loop *loop, uint64_t limit, int64_t patience)
{
	do {
		uint64_t left = limit - loop->started, room = loop->depth - (loop->started - loop->completed);
		uint32_t count = left <= room ? left : room - room % loop->signal_every;
		if (count && (!krp_loop_post_list(loop, count) || loop->started == limit))
			break;
	} while (krp_loop_reap(loop, KRP_LOOP_POLL, patience) && loop->completed < limit && krp_now() < loop->deadline);
	loop->done = loop->completed;
}

static inline bool krp_loop_await_echo(struct krp_loop *loop, int64_t patience)
{
	struct krp_wait wait = { patience };
	uint8_t wanted = loop->offset + loop->done + 1;
	while (__atomic_load_n(loop->watched, __ATOMIC_ACQUIRE) != wanted)
		if (krp_gives_up(&wait))
			return false;
	return true;
}

static inline bool krp_loop_start(struct krp_loop *loop)
{
	if (loop->watched)
		*loop->first = *loop->last = loop->offset + loop->started + 1;
	for (uint32_t i = 0; i < loop->count; i++)
		loop->requests[i].wr_id = KRP_LOOP_ID | (loop->started + 1);
	return krp_loop_post(loop, loop->requests, 1);
}

// One reading of the clock ends a repetition and begins the next.
static inline void krp_loop_time(struct krp_loop *loop, uint64_t limit, int64_t patience, int64_t later)
{
	for (int64_t now = krp_now(); loop->done < limit; patience = later) {
		if (loop->started == loop->done) {
			if (loop->responds && !krp_loop_await_echo(loop, patience))
				return;
			loop->began = now;
			if (!krp_loop_start(loop))
				return;
			if (loop->times_posts)
				loop->posted = krp_now();
		}
		if (loop->completed < loop->started && !krp_loop_reap(loop, 1, patience))
			return;
		if (loop->watched && !loop->responds && !krp_loop_await_echo(loop, patience))
			return;
		now = krp_now();
		loop->done++;
		if (loop->times_posts)
			loop->posts[loop->timed] = loop->posted - loop->began;
		if (!loop->responds)
			loop->times[loop->timed++] = now - loop->began;
		if (now >= loop->deadline || loop->timed == KRP_LOOP_TIMES)
			return;
	}
}

// krp_loop_step goes on until it would wait for longer than patience or, once a repetition has ended, later.
// A slice that is not 0 begins a Run. limit is no less than started.
static inline void krp_loop_step(struct krp_loop *loop, uint64_t limit, int64_t slice, int64_t patience, int64_t later)
{
	if (slice)
		loop->deadline = krp_now() + slice;
	if (loop->depth)
		krp_loop_stream(loop, limit, patience);
	else
		krp_loop_time(loop, limit, patience, later);
}
