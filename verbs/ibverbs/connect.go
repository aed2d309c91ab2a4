//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

const (
	// The reasons of an InfiniBand REJ.
	reasonNoListener = 8
	reasonConsumer   = 28
)

// await returns the id's next event, which must be one of wanted.
func (id *cmID) await(ctx context.Context, wanted ...uint32) (cmEvent, error) {
	for {
		select {
		case <-ctx.Done():
			return cmEvent{}, context.Cause(ctx)
		case event := <-id.events:
			if slices.Contains(wanted, event.kind) {
				return event, nil
			}
			if event.kind != C.RDMA_CM_EVENT_ADDR_CHANGE { // after which the handshake goes on, or times out
				return event, handshakeError(event)
			}
		}
	}
}

func handshakeError(event cmEvent) error {
	code := syscall.Errno(-event.status)
	switch event.kind {
	case eventPanic:
		return event.panicked
	case C.RDMA_CM_EVENT_REJECTED:
		// The kernel refuses in the same way for a listener that has closed, or that has the port
		// at another address. Only data shows that an application said no.
		if slices.ContainsFunc(event.data, func(b byte) bool { return b != 0 }) {
			return &verbs.RejectError{PrivateData: event.data}
		}
		if event.status <= 0 || event.status == reasonNoListener || event.status == reasonConsumer {
			return unix.ECONNREFUSED
		}
		return errno.Errorf(unix.ECONNREFUSED, "the peer's connection manager refused, with reason %d", event.status)
	case C.RDMA_CM_EVENT_ADDR_ERROR, C.RDMA_CM_EVENT_ROUTE_ERROR:
		return errno.Errorf(unix.EHOSTUNREACH, "no RDMA route to the host (%v)", event)
	case C.RDMA_CM_EVENT_UNREACHABLE:
		return errno.Errorf(unix.ETIMEDOUT, "the host's RDMA stack does not answer (%v)", event)
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		return errno.New(unix.ENODEV, "the device was removed")
	case C.RDMA_CM_EVENT_DISCONNECTED:
		return errno.New(unix.ECONNRESET, "the peer left in the handshake")
	}
	if code == unix.ECONNRESET || code == unix.ETIMEDOUT || code == unix.EHOSTUNREACH {
		return fmt.Errorf("%w (%v)", code, event)
	}
	return errno.Errorf(unix.EPROTO, "the handshake failed (%v)", event)
}

func (d *device) checkParams(params verbs.ConnParams, maxData int) error {
	if params.CRC {
		if err := d.info.Require(verbs.MPACRC); err != nil {
			return err
		}
	}
	return provider.CheckParams(params, maxData, d.info.Limits.Reads)
}

func (q *qp) claim() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.claimed || q.alive.Err() != nil {
		return provider.ErrQPUsed
	}
	q.claimed = true
	return nil
}

// untilEnded returns a context that also ends with the QP.
func (q *qp) untilEnded(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(q.alive, func() { cancel(q.Err()) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

func (q *qp) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	maxData := q.device.info.Limits.ConnectData
	if q.isDatagram {
		maxData = 0
	}
	if err := cmp.Or(checkConnectionManager(), q.device.checkParams(params, maxData)); err != nil {
		return verbs.ConnInfo{}, err
	}
	if err := q.claim(); err != nil {
		return verbs.ConnInfo{}, err
	}
	ctx, cancel := q.untilEnded(ctx)
	defer cancel()
	id, err := q.device.resolve(ctx, route.Source, route.Remote, params, q.isDatagram)
	if err == nil {
		err = q.device.checkMTU(params.MTU, id.port())
	}
	if err != nil {
		id.destroy()
		q.end(err)
		return verbs.ConnInfo{}, err
	}
	if q.isDatagram {
		return q.requestResolution(ctx, id, params)
	}

	info := verbs.ConnInfo{IRD: max(params.IRD, 1), ORD: max(params.ORD, 1)}
	err = q.handshake(id, false, info, params)
	var reply cmEvent
	if err == nil {
		reply, err = id.await(ctx, C.RDMA_CM_EVENT_CONNECT_RESPONSE, C.RDMA_CM_EVENT_ESTABLISHED)
	}
	if err == nil {
		q.device.describePath(&info, id, params)
	}
	if err == nil && reply.kind == C.RDMA_CM_EVENT_CONNECT_RESPONSE { // which iWARP has not
		info.IRD, info.ORD = reply.ird, reply.ord
		err = q.whileAlive(func() error {
			if err := codeError(C.krp_advance(id.c, q.c, q.device.changes(params))); err != nil {
				return err
			}
			result, err := C.rdma_establish(id.c)
			return callError(result, err)
		})
	}
	if err != nil && ctx.Err() == nil {
		err = fmt.Errorf("cannot connect to %v: %w", route.Remote, err)
	} else {
		err = provider.Stalled(err, "the route was found, but the connection request got no answer")
	}
	info.PrivateData = reply.data
	return q.finishHandshake(id, info, err)
}

// changes returns those of both ends.
func (d *device) changes(params verbs.ConnParams) C.struct_krp_connection {
	change := C.struct_krp_connection{
		ird: -1, ord: -1, mtu: C.int(cmp.Or(params.MTU, -1)), tos: -1, service_level: -1, flow_label: -1, retries: -1, timeout: -1,
	}
	if params.SourcePort != 0 {
		change.flow_label = C.int(flowLabelFor(params.SourcePort))
	}
	if d.info.Transport == verbs.RoCE && params.TOS != nil { // An acceptance would otherwise have the request's class.
		change.tos = C.int(*params.TOS)
	}
	if d.info.Transport == verbs.InfiniBand && params.ServiceLevel != nil {
		change.service_level = C.int(*params.ServiceLevel)
	}
	if params.AckTimeout != 0 {
		change.timeout = C.int(provider.TimeCode(params.AckTimeout))
	}
	if params.Retries != nil {
		change.retries = C.int(*params.Retries)
	}
	if d.vendor == vendorRxe && (params.Retries == nil || *params.Retries == mostRetries) {
		change.retries = mostRetries - 1 // To rxe alone the usual 7 means forever.
	}
	return change
}

// whileAlive calls act with the lock held, unless the QP has ended.
func (q *qp) whileAlive(act func() error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.Err(); err != nil {
		return err
	}
	return act()
}

// handshake sends the request or the acceptance. It holds the QP's lock only to prepare, because siw
// makes its TCP connection inside the call, and events must not wait for that.
func (q *qp) handshake(id *cmID, passive bool, depths verbs.ConnInfo, params verbs.ConnParams) error {
	q.handshaking.Lock()
	defer q.handshaking.Unlock()
	ird, ord, role := C.int(depths.IRD), C.int(depths.ORD), C.int(0)
	if err := q.whileAlive(func() error {
		q.port.Store(uint32(id.port()))
		if !passive {
			return nil
		}
		role, q.accepting = 1, id
		change := q.device.changes(params)
		change.ird, change.ord = ird, ord
		return codeError(C.krp_advance(id.c, q.c, change))
	}); err != nil {
		return err
	}
	data := params.PrivateData
	return codeError(C.krp_handshake(id.c, q.c, role, ird, ord, unsafe.Pointer(unsafe.SliceData(data)), C.int(len(data))))
}

// notifyEstablished completes a handshake whose last message was lost or overtaken by data.
func (q *qp) notifyEstablished() {
	_ = q.whileAlive(func() error {
		if q.accepting != nil {
			C.rdma_notify(q.accepting.c, C.IBV_EVENT_COMM_EST) // EISCONN if the message came after all
		}
		return nil
	})
}

// finishHandshake gives the id to the QP if the handshake went well, and otherwise ends both.
func (q *qp) finishHandshake(id *cmID, info verbs.ConnInfo, err error) (verbs.ConnInfo, error) {
	q.mu.Lock()
	accepted := q.accepting != nil
	q.accepting = nil
	if err = cmp.Or(err, q.Err()); err != nil {
		q.endLocked(err)
		q.mu.Unlock()
		id.destroy()
		return verbs.ConnInfo{}, err
	}
	q.id, q.connected = id, true
	if accepted {
		q.held.start(q)
	}
	info.Local, info.Remote = id.local(), id.remote()
	if q.device.info.Transport != verbs.IWARP {
		info.QPN = q.number
	}
	q.keepalive.start(q, info, accepted)
	q.mu.Unlock()
	id.handOver(q.handleEvent)
	return info, nil
}

// handleEvent is the [cmHandler] of a connected QP. Ending it calls the driver, and so takes a
// goroutine, which Close waits for.
func (q *qp) handleEvent(event cmEvent) (keptChild bool) {
	var cause error
	switch event.kind {
	case C.RDMA_CM_EVENT_ESTABLISHED, C.RDMA_CM_EVENT_ADDR_CHANGE, C.RDMA_CM_EVENT_TIMEWAIT_EXIT:
		return false
	case C.RDMA_CM_EVENT_DISCONNECTED:
		cause = verbs.ErrPeerDisconnected
		if event.status != 0 {
			cause = errno.Errorf(unix.ECONNRESET, "the peer reset the connection (%v)", event)
		}
	default:
		cause = handshakeError(event)
	}
	if q.alive.Err() == nil && !q.peerEnded.Swap(true) {
		q.ending.Go(func() {
			defer provider.Recover(q.fail)
			q.endByPeer(cause)
		})
	}
	return false
}
