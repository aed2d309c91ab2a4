// The inside of a loop.Loop: it posts requests that are ready, polls, and reads the clock.
//
// Data checks and verdicts are in Go. These parts serve particular tests, and are here for speed:
//   - the echo, which numbers each Write and answers the peer's, for wlat and ib_write_lat;
//   - profiled, the time spent in posts and polls, for the sum_post line of krping;
//   - marks, the progress at given times, for perftest's peak bandwidth;
//   - times_posts, the time of each post, for kdapltest's report;
//   - takes_turns, which keeps one QP of ib_send_bw -q from using up its receives while the others idle.
#include <stdbool.h>
#include <time.h>
#include "glue.h"

enum { KRP_LOOP_POLL = 16, KRP_LOOP_TIMES = 4096, KRP_LOOP_MARKS = 1024 };

// The ID of a loop's request has this bit, and the number of repetitions that its completion proves.
#define KRP_LOOP_ID (1ull << 63)
#define KRP_LOOP_RECEIVE (3ull << 62)

// A krp_mark is a loop.Mark.
struct krp_mark {
	int64_t at;
	uint64_t started, completed;
};

struct krp_loop {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	// A stream's requests are a ring, of which next is the one to post. Those of a timed loop are a list.
	struct ibv_send_wr *requests;
	uint32_t count, next, depth, signal_every, post_list, unsignaled;
	// The receives are a ring too. So many of them are owed to the QP.
	struct ibv_recv_wr *receives, *next_receive;
	uint32_t owed;
	// These are set for an echo.
	uint8_t *watched, *first, *last, offset;
	bool echoes, responds;
	bool times_posts, marks;
	// A stream of short Sends ends its step after a queue's worth, or it would use up the receives of one QP while others idle.
	bool takes_turns;

	uint64_t started, completed, done, profiled, received, received_bytes;
	int64_t epoch, deadline, began, posted;
	int64_t posting, waiting, last_poll;

	// What a step has met. The caller empties them.
	int post_error, others, timed, marked;
	bool poll_failed;
	struct ibv_wc other[KRP_LOOP_POLL];
	int64_t times[KRP_LOOP_TIMES], posts[KRP_LOOP_TIMES];
	struct krp_mark mark[KRP_LOOP_MARKS];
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

// krp_loop_repost posts the receives that are owed, in short lists, which cannot meet their own start.
static inline bool krp_loop_repost(struct krp_loop *loop)
{
	while (loop->owed && !loop->post_error) {
		struct ibv_recv_wr *first = loop->next_receive, *last = first, *bad;
		uint32_t count = 1;
		for (; count < loop->owed && count < KRP_LOOP_POLL; count++)
			last = last->next;
		loop->next_receive = last->next;
		last->next = NULL;
		loop->post_error = krp_code(loop->qp->srq ? ibv_post_srq_recv(loop->qp->srq, first, &bad) : ibv_post_recv(loop->qp, first, &bad));
		last->next = loop->next_receive;
		loop->owed -= count;
	}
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
		if (!(wc->wr_id & KRP_LOOP_ID) || wc->status != IBV_WC_SUCCESS || wc->qp_num != loop->qp->qp_num) {
			loop->other[loop->others++] = *wc;
		} else if (wc->wr_id == KRP_LOOP_RECEIVE) {
			loop->received++;
			loop->received_bytes += wc->byte_len;
			loop->owed += loop->receives != NULL;
		} else {
			loop->completed = wc->wr_id & ~KRP_LOOP_ID;
		}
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

// krp_loop_post_each posts lists of post_list requests, or fewer at the limit.
static inline bool krp_loop_post_each(struct krp_loop *loop, uint32_t count, uint64_t limit)
{
	for (uint32_t length; count; count -= length) {
		struct ibv_send_wr *first = &loop->requests[loop->next], *last = NULL, *following = first;
		length = count < loop->post_list ? count : loop->post_list;
		for (uint64_t n = loop->started + 1; n <= loop->started + length; n++) {
			last = following;
			following = last->next;
			last->wr_id = KRP_LOOP_ID | n;
			last->send_flags &= ~IBV_SEND_SIGNALED;
			if (++loop->unsignaled == loop->signal_every || n == limit) {
				last->send_flags |= IBV_SEND_SIGNALED;
				loop->unsignaled = 0;
			}
		}
		last->next = NULL;
		bool posted = krp_loop_post(loop, first, length);
		last->next = following;
		loop->next = following - loop->requests;
		if (!posted)
			return false;
	}
	return true;
}

static inline void krp_loop_note(struct krp_loop *loop, int64_t now)
{
	if (loop->marks)
		loop->mark[loop->marked++] = (struct krp_mark){ now - loop->epoch, loop->started, loop->completed };
}

// One mark serves a poll and the post that follows it.
static inline void krp_loop_stream(struct krp_loop *loop, uint64_t limit, int64_t patience)
{
	uint64_t turn_ends = loop->takes_turns && loop->count ? loop->started + loop->depth : UINT64_MAX;
	for (bool noted = false; loop->marked < KRP_LOOP_MARKS - 1; noted = true) {
		uint64_t left = limit - loop->started, room = loop->depth - (loop->started - loop->completed), received = loop->received;
		uint32_t count = left <= room ? left : room - room % (loop->post_list ?: loop->signal_every);
		if (count && !noted && loop->marks)
			krp_loop_note(loop, krp_now());
		if (count && (!(loop->post_list ? krp_loop_post_each(loop, count, limit) : krp_loop_post_list(loop, count)) || loop->started == limit))
			break;
		if (!krp_loop_reap(loop, KRP_LOOP_POLL, patience))
			break;
		int64_t now = krp_now();
		krp_loop_note(loop, now);
		if (!krp_loop_repost(loop) || now >= loop->deadline || loop->started >= turn_ends ||
		    (loop->receives ? !received && loop->received : loop->completed >= limit))
			break;
	}
	loop->done = loop->completed;
}

static inline bool krp_loop_await_echo(struct krp_loop *loop, int64_t patience)
{
	if (!loop->watched) {
		while (loop->received <= loop->done)
			if (!krp_loop_reap(loop, 1, patience))
				return false;
		return true;
	}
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
	return krp_loop_post(loop, loop->requests, 1) && krp_loop_repost(loop);
}

// One reading of the clock ends a repetition and begins the next.
static inline void krp_loop_time(struct krp_loop *loop, uint64_t limit, int64_t patience, int64_t later)
{
	for (int64_t now = krp_now(); loop->done < limit; patience = later) {
		if (loop->started == loop->done) {
			if (loop->responds && !krp_loop_await_echo(loop, patience))
				return;
			if (!loop->responds)
				loop->began = now;
			if (!krp_loop_start(loop))
				return;
			if (loop->times_posts)
				loop->posted = krp_now();
		}
		while (loop->completed < loop->started)
			if (!krp_loop_reap(loop, 1, patience))
				return;
		if (loop->echoes && !loop->responds && !krp_loop_await_echo(loop, patience))
			return;
		now = krp_now();
		loop->done++;
		if (loop->times_posts)
			loop->posts[loop->timed] = loop->posted - loop->began;
		loop->times[loop->timed++] = now - loop->began;
		loop->began = now;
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
	krp_loop_repost(loop);
}
