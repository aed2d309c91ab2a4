package harness

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// Connections is the QPs of a test that does not hold them itself. Its zero value has none.
type Connections struct {
	mu  sync.Mutex
	qps []verbs.QP
}

// Add adds a QP that is yet to connect.
func (c *Connections) Add(qp verbs.QP) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.qps) == cap(c.qps) { // or a test that makes many would keep them all
		c.qps = slices.DeleteFunc(c.qps, func(old verbs.QP) bool { return old.Err() != nil })
	}
	c.qps = append(c.qps, qp)
}

// Gone reports whether there has been a peer, and every connection to it has ended.
func (c *Connections) Gone() (gone bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, qp := range c.qps {
		err := qp.Err()
		if err == nil {
			return false
		}
		gone = gone || !errors.Is(err, unix.ECONNREFUSED)
	}
	return gone
}

// AwaitDelivery returns once all completed work has reached the peer, or its connection has ended.
func (c *Connections) AwaitDelivery(ctx context.Context) error {
	c.mu.Lock()
	qps := slices.Clone(c.qps)
	c.mu.Unlock()
	// No event announces an acknowledgement. Each pause is a small part of the wait so far, so it adds little to a figure.
	const pausesInWait = 100
	start := time.Now()
	for _, qp := range qps {
		for qp.Unacknowledged() > 0 {
			if err := timeout.Sleep(ctx, time.Since(start)/pausesInWait); err != nil {
				return err
			}
		}
	}
	return nil
}

// OnNewQP returns d, made to call each of notes with every QP that it creates.
func OnNewQP(d verbs.Device, notes ...func(verbs.QP)) verbs.Device { return &notingDevice{d, notes} }

type notingDevice struct {
	verbs.Device
	notes []func(verbs.QP)
}

func (d *notingDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	if err != nil {
		return nil, err
	}
	for _, note := range d.notes {
		note(qp)
	}
	return qp, nil
}
