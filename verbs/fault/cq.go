package fault

import (
	"context"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

type cq struct {
	verbs.CQ
	in *Injector
}

func (d *device) CreateCQ(depth int) (verbs.CQ, error) {
	inner, err := d.Device.CreateCQ(depth)
	if err != nil {
		return nil, err
	}
	return &cq{CQ: inner, in: d.in}, nil
}

func unwrap(queue verbs.CQ) verbs.CQ {
	if c, ok := queue.(*cq); ok {
		return c.CQ
	}
	return queue
}

func (c *cq) Poll(out []verbs.Completion) (int, error) {
	n, err := c.CQ.Poll(out)
	return c.filter(out[:n]), err
}

func (c *cq) Wait(ctx context.Context, out []verbs.Completion) (int, error) {
	for {
		n, err := c.CQ.Wait(ctx, out)
		n = c.filter(out[:n])
		if n > 0 || err != nil {
			return n, err
		}
	}
}

// filter moves the completions that the test is to see to the front, and returns how many they are.
func (c *cq) filter(completions []verbs.Completion) (kept int) {
	for _, done := range completions {
		if c.in.stalled() || done.Status == verbs.Flushed && c.in.hidesEndOf(done.QP) {
			continue
		}
		if done.Status == verbs.Success && provider.Op(done.Op).FillsLocal() {
			c.in.delivered()
		}
		completions[kept] = done
		kept++
	}
	return kept
}

func (in *Injector) hidesEndOf(number uint32) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	for q := range in.qps {
		if q.Number() == number {
			return q.endIsHidden()
		}
	}
	return false
}
