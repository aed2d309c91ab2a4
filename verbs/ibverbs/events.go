//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"maps"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// startEvents starts the device's two goroutines. All of its CQs share one completion channel.
func (d *device) startEvents() (err error) {
	d.channel, err = C.ibv_create_comp_channel(d.context)
	if d.channel == nil {
		return d.cannot("create a completion channel", err)
	}
	broken := func(cause error) {
		if code, ok := cause.(syscall.Errno); ok { //nolint:errorlint // a panic only wraps its errno
			cause = errno.Errorf(unix.ENODEV, "device %s was removed, or has failed: %v", d.info.Name, code)
		}
		d.fail(cause)
	}

	var which C.uintptr_t
	if d.cqPump, err = startPump(int(d.channel.fd), func() syscall.Errno {
		code := C.krp_next_cq_event(d.channel, &which)
		if c := d.cqAt(uintptr(which)); code == 0 && c != nil {
			c.signal()
		}
		return syscall.Errno(code)
	}, broken); err != nil {
		return err
	}

	var event C.struct_krp_async_event
	d.asyncPump, err = startPump(int(d.context.async_fd), func() syscall.Errno {
		code := C.krp_next_async_event(d.context, &event)
		if code == 0 {
			d.handle(&event)
		}
		return syscall.Errno(code)
	}, broken)
	return err
}

func (d *device) cqAt(address uintptr) *cq {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.cqs[address]
}

func (d *device) qpNumbered(number uint32) *qp {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.qps[number]
}

func (d *device) queuePairs() []*qp {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.qps))
}

func (d *device) handle(event *C.struct_krp_async_event) {
	text := C.GoString(C.ibv_event_type_str(event._type))
	q := d.qpNumbered(uint32(event.qp))
	switch event._type {
	case C.IBV_EVENT_QP_FATAL, C.IBV_EVENT_QP_REQ_ERR, C.IBV_EVENT_QP_ACCESS_ERR:
		if q != nil {
			q.endSoon(errno.Errorf(unix.EPROTO, "%s ended the connection: %s", d.info.Name, text))
		}
	case C.IBV_EVENT_COMM_EST:
		if q != nil {
			q.notifyEstablished()
		}
	case C.IBV_EVENT_CQ_ERR:
		if c := d.cqAt(uintptr(event.cq)); c != nil {
			c.fail(errno.New(unix.EOVERFLOW, "the CQ overflowed"))
		}
	case C.IBV_EVENT_PORT_ERR:
		cause := errno.Errorf(unix.ENETDOWN, "port %d of %s went down", event.port, d.info.Name)
		for _, q := range d.queuePairs() {
			if q.port.Load() == uint32(event.port) {
				q.end(cause)
			}
		}
	case C.IBV_EVENT_DEVICE_FATAL:
		d.fail(errno.Errorf(unix.ENODEV, "device %s was removed, or has failed: %s", d.info.Name, text))
	}
}

// fail ends all that waits on the device.
func (d *device) fail(cause error) {
	d.die(cause)
	for _, q := range d.queuePairs() {
		provider.Fail(q.fail, cause)
	}
}
