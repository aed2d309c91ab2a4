package perftest

// With -R or -z the side channel is a connection of the connection manager, and each item is one Send.

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// controlInboxes leaves room for the frames of a krpingd peer while this process is not running.
	controlInboxes = 128
	controlSend    = controlInboxes
)

type control struct {
	scope  harness.Scope
	cq     verbs.CQ
	qp     verbs.QP
	memory verbs.SGE
	// sending admits one Send, and sent has its completion. One that was given up leaves the connection unusable.
	sending sync.Mutex
	sent    chan struct{}
	broken  error
	inbox   [wire.MaxFrame]byte
}

// newControl returns one that is ready to connect.
func newControl(device verbs.Device) (*control, error) {
	c := &control{sent: make(chan struct{}, 1)}
	if err := c.open(device); err != nil {
		_ = c.close()
		return nil, harness.During("making the side channel", err)
	}
	return c, nil
}

func (c *control) open(device verbs.Device) error {
	pd, err := device.CreatePD()
	if err != nil {
		return err
	}
	c.scope.Add(pd.Close)
	if c.memory, _, err = registerNew(&c.scope, device, pd, (controlInboxes+1)*wire.MaxFrame, verbs.LocalWrite); err != nil {
		return err
	}
	if c.cq, c.qp, err = createQueues(&c.scope, device, verbs.QPConfig{PD: pd, SendDepth: 1, RecvDepth: controlInboxes}); err != nil {
		return err
	}
	for slot := 0; slot < controlInboxes && err == nil; slot++ {
		err = c.postReceive(uint64(slot))
	}
	return err
}

func (c *control) slot(index uint64) verbs.SGE {
	return part(c.memory, int(index)*wire.MaxFrame, wire.MaxFrame)
}

func (c *control) postReceive(slot uint64) error {
	_, err := c.qp.PostRecv([]verbs.RecvRequest{{ID: slot, Local: []verbs.SGE{c.slot(slot)}}})
	return err
}

func (c *control) send(ctx context.Context, message []byte) error {
	c.sending.Lock()
	defer c.sending.Unlock()
	if c.broken != nil {
		return c.broken
	}
	outbox := c.slot(controlSend)
	outbox.Bytes = outbox.Bytes[:copy(outbox.Bytes, message)]
	if _, err := c.qp.PostSend([]verbs.SendRequest{{ID: controlSend, Op: verbs.OpSend, Local: []verbs.SGE{outbox}}}); err != nil {
		return err
	}
	select {
	case <-c.sent:
	case <-c.qp.Done(): // perhaps since the peer has had it. If not, the next receive will tell.
	case <-ctx.Done():
		c.broken = context.Cause(ctx)
	}
	return c.broken
}

func (c *control) receive(ctx context.Context) ([]byte, error) {
	var done [1]verbs.Completion
	for {
		if _, err := c.cq.Wait(ctx, done[:]); err != nil {
			return nil, err
		}
		switch got := done[0]; {
		case got.ID == controlSend:
			if got.Status == verbs.Success {
				c.sent <- struct{}{}
			}
		case got.Status == verbs.LocalLengthError:
			return nil, errno.Errorf(unix.EPROTO, "the peer sent over %d bytes on the side channel: it is not perftest", wire.MaxFrame)
		case got.Status != verbs.Success && errors.Is(c.qp.Err(), unix.ECONNRESET):
			return nil, errPeerLeft
		case got.Status != verbs.Success:
			return nil, fmt.Errorf("the side channel failed: %w", c.qp.Err())
		default:
			length := copy(c.inbox[:], c.slot(got.ID).Bytes[:got.Length])
			return c.inbox[:length], c.postReceive(got.ID)
		}
	}
}

func (c *control) close() error { return c.scope.Free() }

// openControl has connect join a new control connection to its peer.
func openControl(device verbs.Device, connect func(verbs.QP) (verbs.ConnInfo, error)) (*channel, error) {
	c, err := newControl(device)
	if err != nil {
		return nil, err
	}
	info, err := connect(c.qp)
	if err != nil {
		_ = c.close()
		return nil, err
	}
	return newChannel(c, info.Local, info.Remote), nil
}
