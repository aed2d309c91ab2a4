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

const (
	// OwnID marks the ID of a loop's request, and no other may have it. Below it is the number of repetitions that its
	// completion proves. Such a completion may follow a loop that was closed early.
	OwnID = 1 << 63
	// ReceiveID is that of each of its receives.
	ReceiveID = OwnID | 1<<62
)

// A portable loop needs only the methods that every QP has.
type portable struct {
	Config
	Progress
	qp       verbs.QP
	qpNumber uint32
	list     []verbs.SendRequest
	polled   []verbs.Completion
	yielder  Yielder
	// unsignaled counts the requests of a stream since the last that will give a completion.
	unsignaled int
	// receiveList is for the next post of receives, and receivesPosted counts those before.
	receiveList    []verbs.RecvRequest
	receivesPosted int
	// The clock counts from epoch. The others are moments of the repetition in hand.
	epoch         time.Time
	began, posted time.Duration
}

// NewPortable is for a provider that does without its own loop on some device.
func NewPortable(qp verbs.QP, config Config) (Loop, error) {
	l := &portable{Config: config, qp: qp, qpNumber: qp.Number(), epoch: cmp.Or(config.Epoch, time.Now())}
	if config.Depth > 0 {
		l.list, l.polled = make([]verbs.SendRequest, config.Depth), make([]verbs.Completion, min(config.Depth+len(config.Receives)*64, 64))
	} else {
		// Taking no more than one leaves the flush that follows the peer's last message for the step that it really ends.
		l.list, l.polled = slices.Clone(config.Requests), make([]verbs.Completion, 1)
		for i := range l.list[:len(l.list)-1] {
			l.list[i].Flags |= verbs.Unsignaled
		}
	}
	l.began = l.now()
	return l, l.postReceives(config.FirstReceives)
}

func (l *portable) Close() {}

func (l *portable) now() time.Duration { return time.Since(l.epoch) }

func (l *portable) Run(ctx context.Context, limit uint64) (_ *Progress, err error) {
	l.Times, l.Posts, l.Others, l.Marks = l.Times[:0], l.Posts[:0], l.Others[:0], l.Marks[:0]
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

func (l *portable) mark() {
	if !l.Epoch.IsZero() {
		l.Marks = append(l.Marks, Mark{At: l.now(), Started: l.Started, Completed: l.Completed})
	}
}

func (l *portable) stream(ctx context.Context, limit uint64) error {
	left := limit - min(l.Started, limit)
	count := min(left, uint64(l.Depth)-(l.Started-l.Completed))
	if count < left && l.PostList != AnyLength {
		count -= count % uint64(cmp.Or(l.PostList, l.SignalEvery))
	}
	if count > 0 {
		l.mark()
		for list := range slices.Chunk(l.buildList(count, limit), cmp.Or(max(l.PostList, 0), l.Depth)) {
			if err := l.post(list, uint64(len(list))); err != nil {
				return err
			}
		}
		if l.Started == limit {
			return nil
		}
	}
	before := l.Completed
	err := l.reap(ctx)
	if l.Completed > before {
		l.mark()
	}
	return err
}

func (l *portable) buildList(count, limit uint64) []verbs.SendRequest {
	list, next := l.list[:count], int(l.Started%uint64(len(l.Requests)))
	for i := range list {
		n := l.Started + uint64(i)
		l.starting(n)
		list[i] = l.Requests[next]
		list[i].ID = OwnID | (n + 1)
		next, l.unsignaled = next+1, l.unsignaled+1
		if next == len(l.Requests) {
			next = 0
		}
		if l.unsignaled == l.SignalEvery || n+1 == limit || i == len(list)-1 && l.PostList == 0 {
			l.unsignaled = 0
		} else {
			list[i].Flags |= verbs.Unsignaled
		}
	}
	return list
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
			if err := l.awaitEcho(ctx); err != nil || len(l.Others) > 0 {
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
		if l.Completed > l.Done {
			now := l.now()
			l.Done, l.Times, l.began = l.Completed, append(l.Times, now-l.began), now
		}
		return err
	}
	if err := l.awaitEcho(ctx); err != nil || len(l.Others) > 0 {
		return err
	}
	return l.start()
}

func (l *portable) starting(n uint64) {
	if l.Hooks != nil {
		l.Hooks.Starting(n)
	}
}

func (l *portable) start() error {
	l.starting(l.Started)
	if l.Echo != nil && l.Echo.Watched != nil {
		data := l.list[0].Local[0].Bytes
		data[0], data[len(data)-1] = l.number(), l.number()
	}
	if l.Hooks != nil { // which may have changed an operand
		l.list[0].CompareAdd, l.list[0].Swap = l.Requests[0].CompareAdd, l.Requests[0].Swap
	}
	for i := range l.list {
		l.list[i].ID = OwnID | (l.Started + 1)
	}
	return l.post(l.list, 1)
}

func (l *portable) number() byte { return l.Echo.Last + byte(l.Done+1) }

func (l *portable) awaitEcho(ctx context.Context) (err error) {
	if l.Echo.Watched == nil {
		for l.Received <= l.Done && len(l.Others) == 0 && err == nil {
			err = l.reap(ctx)
		}
		return err
	}
	err = l.qp.AwaitByte(ctx, verbs.ByteWait{At: l.Echo.Watched, Want: l.number(), NeverSleep: l.Spin})
	if err == nil && l.Hooks != nil {
		err = l.Hooks.Arrived(l.Done)
	}
	return err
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

func (l *portable) refused(err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(l.qp.Err(), errno.Errorf(unix.EPROTO, "cannot post work: %w", err))
}

func (l *portable) post(list []verbs.SendRequest, repetitions uint64) error {
	profiles := l.Started < l.Profiled
	start := l.stamp(profiles)
	_, err := l.qp.PostSend(list)
	l.Profile.Posting += l.stamp(profiles) - start
	if err != nil {
		return l.refused(err)
	}
	l.Started += repetitions
	return nil
}

func (l *portable) postReceives(count int) error {
	if count == 0 || l.qp.Err() != nil {
		return nil //nolint:nilerr // the poll reports why the QP has ended
	}
	l.receiveList = l.receiveList[:0]
	for range count {
		l.receiveList = append(l.receiveList, verbs.RecvRequest{ID: ReceiveID, Local: l.Receives[l.receivesPosted%len(l.Receives)].Local})
		l.receivesPosted++
	}
	post := l.qp.PostRecv
	if l.SRQ != nil {
		post = l.SRQ.PostRecv
	}
	_, err := post(l.receiveList)
	return l.refused(err)
}

// poll takes at least one completion, unless the loop shares its goroutine.
func (l *portable) poll(ctx context.Context) (n int, err error) {
	profiles := l.Completed < l.Profiled
	first := l.stamp(profiles)
	last := first
	switch {
	case l.Shares:
		n, err = l.CQ.Poll(l.polled)
	case l.Spin:
		for n, err = l.CQ.Poll(l.polled); n == 0 && err == nil; n, err = l.CQ.Poll(l.polled) {
			if ctx.Err() != nil {
				return 0, context.Cause(ctx)
			}
			l.yielder.Idle()
			last = l.stamp(profiles)
		}
		l.yielder.Reset()
	default:
		n, err = l.CQ.Wait(ctx, l.polled)
	}
	end := l.stamp(profiles)
	l.Profile.Waiting += end - first
	l.Profile.LastPoll += end - last
	return n, err
}

func (l *portable) reap(ctx context.Context) error {
	completed, received := l.Completed, l.Received
	n, err := l.poll(ctx)
	for i := range n {
		c := &l.polled[i]
		switch isOwn := c.ID&OwnID != 0 && c.QP == l.qpNumber; {
		case isOwn && c.Status == verbs.Success && c.ID == ReceiveID:
			l.Received, l.ReceivedBytes = l.Received+1, l.ReceivedBytes+uint64(c.Length)
			continue
		case isOwn && c.Status == verbs.Success:
			l.Completed = c.ID &^ OwnID
			continue
		case isOwn:
			c.ID = l.FailureID()
		}
		l.Others = append(l.Others, *c)
	}
	if l.Depth > 0 {
		l.Done = l.Completed
	}
	if l.Hooks != nil && err == nil {
		err = l.callHooks(completed, received)
	}
	if l.Received > received {
		err = cmp.Or(err, l.postReceives(int(l.Received-received)))
	}
	return err
}

// callHooks reports the repetitions that have completed, and the receives that have arrived, since there were so many.
func (l *portable) callHooks(completed, received uint64) (err error) {
	for ; completed < l.Completed && err == nil; completed++ {
		err = l.Hooks.Completed(completed)
	}
	for ; received < l.Received && err == nil; received++ {
		err = l.Hooks.Arrived(received)
	}
	return err
}
