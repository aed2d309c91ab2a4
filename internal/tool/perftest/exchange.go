package perftest

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

// lookEvery is how often an end that waits looks at what else has happened.
const lookEvery = 100 * time.Millisecond

// exchange returns the peer's item.
func (t *test) exchange(own []byte, length measure) (theirs []byte, err error) {
	ctx := t.waiting
	if ctx == nil {
		var cancel context.CancelFunc
		ctx, cancel = t.UntilTimeout(t.stop)
		defer cancel()
	}
	if t.dials() {
		if err := t.side.sendItem(ctx, own); err != nil {
			return nil, err
		}
	}
	theirs, err = t.side.receiveItem(ctx, length)
	if err == nil && !t.dials() {
		err = t.side.sendItem(ctx, own)
	}
	return theirs, err
}

func (t *test) exchangeKeys(own wire.Keys) (wire.Keys, error) {
	if version := t.peer.version; t.sideByCM {
		return exchangeParsed(t, own.Binary(version), func(item []byte) (wire.Keys, error) { return wire.ParseBinary(item, version) })
	}
	item, err := t.exchange(own.Text(), func(start []byte) int {
		if end := slices.Index(start, 0); end >= 0 { // which comes early in an item of another kind
			return min(end+1, wire.TextWithGIDLen)
		}
		return wire.TextWithGIDLen
	})
	if err != nil {
		return wire.Keys{}, err
	}
	return wire.ParseText(item)
}

// exchangeReports returns the peer's items, which it may begin to send at any time.
func (t *test) exchangeReports(own wire.Report) (theirs []byte, err error) {
	err = t.patiently(func() error {
		for item := range slices.Chunk(own.Encode(), wire.FigureLen) {
			got, err := t.exchange(item, exactly(wire.FigureLen))
			if err != nil {
				return err
			}
			theirs = append(theirs, got...)
		}
		return nil
	})
	return theirs, harness.During("exchanging figures", err)
}

func (t *test) exchangeRows(own row) (*row, error) {
	items, err := t.exchangeReports(t.reportOf(own))
	if err != nil {
		return nil, err
	}
	report, err := wire.ParseReport(items)
	return new(rowOf(report)), err
}

// watching returns a context that ends when look, which is called now and then, gives an error.
func (t *test) watching(look func() error) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(t.stop)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for timeout.Sleep(ctx, lookEvery) == nil {
			if err := errno.Catch(look); err != nil {
				cancel(err)
			}
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
	}
}

// untilPeerLeaves is for a wait that is not on the side channel. It has the timeout too.
func (t *test) untilPeerLeaves() (context.Context, context.CancelFunc) {
	start := time.Now()
	return t.watching(func() error {
		if t.Timeout > 0 && time.Since(start) > t.Timeout {
			return t.ErrTimeout()
		}
		return t.side.latest().end
	})
}

// patiently has exchanges wait for as long as the peer shows signs of life: a krpingd one beats, and roce0 counts
// packets. If neither can be seen, only a timeout that the command gives counts, beyond -D.
func (t *test) patiently(exchanges func() error) error {
	signs := func() (count uint64, visible bool) {
		if packets := t.meter.Packets.Total(); packets != nil {
			count, visible = packets.Received, true
		}
		return count + t.side.latest().beats, visible || t.peer.isKrpingd()
	}
	seen, visible := signs()
	limit, since := t.Timeout, time.Now()
	if !visible && (!t.given["--timeout"] || t.endless) {
		limit = 0
	} else if !visible && limit > 0 {
		limit += t.duration()
	}
	ctx, cancel := t.watching(func() error {
		if count, _ := signs(); count != seen {
			seen, since = count, time.Now()
		} else if limit > 0 && time.Since(since) > limit {
			return t.ErrTimeout()
		}
		return t.laneFailure()
	})
	var serving sync.WaitGroup
	if t.isSoftware() && !t.sends() && !t.receives() { // such a device answers soonest while somebody waits on it
		serving.Go(func() {
			defer t.pinWorker()()
			_, _ = t.lanes[0].cq.Wait(ctx, make([]verbs.Completion, 1))
		})
	}
	t.waiting = ctx
	defer func() {
		t.waiting = nil
		cancel()
		serving.Wait()
	}()
	return exchanges()
}
