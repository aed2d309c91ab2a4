package loop

import (
	"cmp"
	"context"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// OwnID marks the ID of a loop's request, and no other may have it. Below it is the number of repetitions that its
// completion proves. Such a completion may follow a loop that was closed early.
const OwnID = 1 << 63

// A portable loop needs only the methods that every QP has.
type portable struct {
	Config
	Progress
	qp      verbs.QP
	list    []verbs.SendRequest
	polled  []verbs.Completion
	yielder Yielder
	// The clock counts from epoch. The others are moments of the repetition in hand.
	epoch         time.Time
	began, posted time.Duration
}

// NewPortable is for a provider that does without its own loop on some device.
func NewPortable(qp verbs.QP, config Config) Loop {
	l := &portable{Config: config, qp: qp, epoch: time.Now()}
	if config.Depth > 0 {
		l.list, l.polled = make([]verbs.SendRequest, config.Depth), make([]verbs.Completion, min(config.Depth, 64))
		return l
	}
	// Taking no more than one leaves the flush that follows the peer's last message for the step that it really ends.
	l.list, l.polled = slices.Clone(config.Requests), make([]verbs.Completion, 1)
	for i := range l.list[:len(l.list)-1] {
		l.list[i].Flags |= verbs.Unsignaled
	}
	return l
}

func (l *portable) Close() {}

func (l *portable) now() time.Duration { return time.Since(l.epoch) }

func (l *portable) Run(ctx context.Context, limit uint64) (_ *Progress, err error) {
	l.Times, l.Posts, l.Others = l.Times[:0], l.Posts[:0], l.Others[:0]
	switch {
	case l.Depth > 0:
		err = l.stream(ctx, limit)
	case l.Echo != nil && l.Echo.Responds:
		err = l.respond(ctx)
	default:
		err = l.time(ctx, limit)
	}
	return &l.Progress, err
}

func (l *portable) stream(ctx context.Context, limit uint64) error {
	every, left := uint64(l.SignalEvery), limit-min(l.Started, limit)
	count := min(left, uint64(l.Depth)-(l.Started-l.Completed))
	if count < left {
		count -= count % every
	}
	if count == 0 {
		return l.reap(ctx)
	}
	list, next, unsignaled := l.list[:count], int(l.Started%uint64(len(l.Requests))), uint64(0)
	for i := range list {
		list[i] = l.Requests[next]
		list[i].ID = OwnID | (l.Started + uint64(i) + 1)
		next, unsignaled = next+1, unsignaled+1
		if next == len(l.Requests) {
			next = 0
		}
		if unsignaled == every || i == len(list)-1 {
			unsignaled = 0
		} else {
			list[i].Flags |= verbs.Unsignaled
		}
	}
	if err := l.post(list, count); err != nil || l.Started == limit {
		return err
	}
	return l.reap(ctx)
}

func (l *portable) time(ctx context.Context, limit uint64) error {
	for now, deadline := l.now(), l.now()+Slice; l.Done < max(limit, l.Started) && now < deadline && len(l.Times) < MaxTimes; {
		if l.Started == l.Done {
			l.began = now
			if err := l.start(); err != nil {
				return err
			}
			l.posted = l.stamp(l.TimesPosts)
		}
		if err := l.complete(ctx); err != nil || len(l.Others) > 0 {
			return err
		}
		if l.Echo != nil {
			if err := l.awaitEcho(ctx); err != nil {
				return err
			}
		}
		now, l.Done = l.now(), l.Started
		l.Times = append(l.Times, now-l.began)
		if l.TimesPosts {
			l.Posts = append(l.Posts, l.posted-l.began)
		}
	}
	return nil
}

// respond does half a repetition, since the peer owes an answer in one half and not in the other.
func (l *portable) respond(ctx context.Context) error {
	if l.Started > l.Done {
		err := l.complete(ctx)
		l.Done = l.Completed
		return err
	}
	if err := l.awaitEcho(ctx); err != nil {
		return err
	}
	return l.start()
}

func (l *portable) start() error {
	if l.Echo != nil {
		data := l.list[0].Local[0].Bytes
		data[0], data[len(data)-1] = l.number(), l.number()
	}
	for i := range l.list {
		l.list[i].ID = OwnID | (l.Started + 1)
	}
	return l.post(l.list, 1)
}

func (l *portable) number() byte { return l.Echo.Last + byte(l.Done+1) }

func (l *portable) awaitEcho(ctx context.Context) error {
	return l.qp.AwaitByte(ctx, verbs.ByteWait{At: l.Echo.Watched, Want: l.number(), NeverSleep: l.Spin})
}

func (l *portable) complete(ctx context.Context) (err error) {
	for l.Completed < l.Started && len(l.Others) == 0 && err == nil {
		err = l.reap(ctx)
	}
	return err
}

// stamp reads the clock only while the profile needs it.
func (l *portable) stamp(profiles bool) time.Duration {
	if profiles {
		return l.now()
	}
	return 0
}

func (l *portable) post(list []verbs.SendRequest, repetitions uint64) error {
	profiles := l.Started < l.Profiled
	start := l.stamp(profiles)
	_, err := l.qp.PostSend(list)
	l.Profile.Posting += l.stamp(profiles) - start
	if err != nil {
		return cmp.Or(l.qp.Err(), errno.Errorf(unix.EPROTO, "cannot post work: %w", err))
	}
	l.Started += repetitions
	return nil
}

// reap takes at least one completion.
func (l *portable) reap(ctx context.Context) (err error) {
	profiles := l.Completed < l.Profiled
	first := l.stamp(profiles)
	last, n := first, 0
	if l.Spin {
		for n, err = l.CQ.Poll(l.polled); n == 0 && err == nil; n, err = l.CQ.Poll(l.polled) {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			l.yielder.Idle()
			last = l.stamp(profiles)
		}
		l.yielder.Reset()
	} else {
		n, err = l.CQ.Wait(ctx, l.polled)
	}
	end := l.stamp(profiles)
	l.Profile.Waiting += end - first
	l.Profile.LastPoll += end - last

	for _, c := range l.polled[:n] {
		switch isOwn := c.ID&OwnID != 0 && c.QP == l.qp.Number(); {
		case isOwn && c.Status == verbs.Success:
			l.Completed = c.ID &^ OwnID
			continue
		case isOwn:
			c.ID = l.Requests[0].ID
		}
		l.Others = append(l.Others, c)
	}
	if l.Depth > 0 {
		l.Done = l.Completed
	}
	return err
}
