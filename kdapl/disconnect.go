package kdapl

import (
	"context"
	"errors"
	"sync"

	"github.com/krpingd/krpingd/verbs"
)

func (c *connection) awaitEnd(ctx context.Context, pair *queuePair) Event {
	var draining sync.WaitGroup
	drain := func() {
		pair.awaitRequests(ctx)
		pair.qp.Disconnect()
	}
	for asked := c.draining; ; asked = nil {
		select {
		case <-asked:
			draining.Go(func() { c.contain(pair.ep, drain) })
			continue
		case <-pair.qp.Done():
		case <-ctx.Done():
		}
		break
	}
	c.cancel()
	draining.Wait()
	pair.qp.Disconnect()
	event := Event{Number: ConnectionBroken, Err: pair.qp.Err()}
	if errors.Is(event.Err, verbs.ErrDisconnected) || errors.Is(event.Err, verbs.ErrPeerDisconnected) {
		event.Number = ConnectionDisconnected
	}
	return event
}

// end disconnects the QP, and then makes the EP Disconnected. The event is that of the first call.
// The caller holds no lock, since a disconnect may wait for the peer.
func (ep *EP) end(conn *connection, event Event) {
	ep.mu.Lock()
	if conn.ending == nil {
		event.EP, conn.ending = ep, &event
	}
	ep.mu.Unlock()
	defer ep.announceEnd(conn) // even if the device panics
	conn.cancel()
	conn.qp.Disconnect()
}

func (ep *EP) announceEnd(conn *connection) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if ep.conn == conn && ep.state != Disconnected {
		ep.state = Disconnected
		ep.config.ConnectEVD.post(*conn.ending)
	}
}

// abort is end for whatever connection the EP has.
func (ep *EP) abort(event Event) {
	ep.mu.Lock()
	conn, state := ep.conn, ep.state
	ep.mu.Unlock()
	if conn != nil && state != Disconnected {
		ep.end(conn, event)
	}
}

func disconnected() Event { return Event{Number: ConnectionDisconnected, Err: verbs.ErrDisconnected} }

// Disconnect ends the connection, or the attempt at one, and flushes the DTOs. [Graceful] first lets
// the posted requests complete, in state [DisconnectPending], which [Abrupt] cuts short. Each side
// gets one event for the end, whether or not it calls this.
func (ep *EP) Disconnect(flag CloseFlag) error {
	ia, err := lock(ep)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	return ep.disconnect(flag)
}

func (ep *EP) disconnect(flag CloseFlag) (err error) {
	ep.ia.trace.printf("kDAPL: dapl_ep_disconnect(%v, %X)", at(ep), flag)
	defer func() { ep.ia.trace.returns("dapl_ep_disconnect", err) }()
	if err := flag.check(); err != nil {
		return err
	}
	conn, err := ep.beginDisconnect(flag)
	if conn != nil {
		ep.ia.unlocked(func() { ep.end(conn, disconnected()) })
	}
	return err
}

// beginDisconnect returns the connection if the caller is to end it now.
func (ep *EP) beginDisconnect(flag CloseFlag) (*connection, error) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	switch {
	case ep.conn == nil:
		return nil, ep.require("disconnect")
	case ep.state == Disconnected:
		return nil, nil
	case flag == Graceful && ep.state == DisconnectPending:
		return nil, badArgument(2).because("a graceful disconnect is under way already")
	case flag == Graceful && ep.state == Connected:
		if !ep.pair.unsignaledLast || ep.pair.postRequest(marker(), record{marker: true}) == nil {
			ep.state = DisconnectPending
			close(ep.conn.draining)
			return nil, nil
		}
	}
	return ep.conn, nil
}
