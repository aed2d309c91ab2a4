package roce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/listen"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A service is an RDMA port at an address. Datagram QPs have ports of their own.
type service struct {
	addr     netip.AddrPort
	datagram bool
}

// A listener is an RDMA port, which is only an entry in the device's table.
type listener struct {
	seal.Provider
	device *device
	service
	link   link
	socket *socket
	// queue is guarded by the device's lock. wake has a value when it may have a request.
	queue  []*request
	wake   chan struct{}
	closed chan struct{}
}

// Listen leaves the TOS to each acceptance.
func (d *device) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	params := listen.NewParams(options)
	local = soft.Unmapped(local)
	if !local.IsValid() {
		return nil, errno.New(unix.EINVAL, "there is no address to listen on")
	}
	l := &listener{device: d, service: service{local, params.Datagram}, wake: make(chan struct{}, 1), closed: make(chan struct{})}
	if err := l.open(); err != nil {
		return nil, fmt.Errorf("cannot listen on %v: %w", local, err)
	}
	return l, nil
}

func (l *listener) open() (err error) {
	if l.link, err = linkOf(l.addr.Addr()); err != nil {
		return err
	}
	l.addr = l.link.keyWithPort(l.addr)
	addr := l.addr.Addr()
	if err := checkLocal(addr); err != nil {
		return err
	}
	if l.socket, err = l.device.acquire(addr, false); err != nil {
		return err
	}
	if !l.takePort() {
		l.socket.release()
		return unix.EADDRINUSE
	}
	return nil
}

// checkLocal is for an address that a wildcard's socket would serve without a bind of its own.
func checkLocal(addr netip.Addr) error {
	if addr.IsMulticast() {
		return unix.EADDRNOTAVAIL
	}
	probe, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	if code, ok := errors.AsType[syscall.Errno](err); ok {
		return code
	} else if err != nil {
		return err
	}
	return probe.Close()
}

func (l *listener) takePort() bool {
	d := l.device
	d.mu.Lock()
	defer d.mu.Unlock()
	const tries = 100
	for range tries {
		addr := l.addr
		if addr.Port() == 0 {
			addr = netip.AddrPortFrom(addr.Addr(), ephemeralPort())
		}
		if wanted := (service{addr, l.datagram}); !d.isTaken(wanted) {
			l.service, d.listeners[wanted] = wanted, l
			return true
		} else if l.addr.Port() != 0 {
			break
		}
	}
	return false
}

func (d *device) isTaken(s service) bool {
	if s.addr.Addr().IsUnspecified() {
		for other := range d.listeners {
			if other.addr.Port() == s.addr.Port() && other.addr.Addr().Is4() == s.addr.Addr().Is4() && other.datagram == s.datagram {
				return true
			}
		}
	}
	return d.listenerFor(s) != nil
}

func (d *device) listenerFor(s service) *listener {
	return cmp.Or(d.listeners[s], d.listeners[service{netip.AddrPortFrom(wildcardOf(s.addr.Addr()), s.addr.Port()), s.datagram}])
}

func (l *listener) Addr() netip.AddrPort { return l.link.named(l.addr) }

// add is called with the device's lock held.
func (l *listener) add(r *request) {
	if len(l.queue) == l.device.config.MaxHandshakes {
		delete(l.device.requests, l.queue[0].key)
		l.queue[0], l.queue = nil, l.queue[1:]
	}
	l.device.requests[r.key], l.queue = r, append(l.queue, r)
	l.signal()
}

func (l *listener) signal() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	for {
		select {
		case <-l.wake:
		case <-l.closed:
			return nil, provider.ErrListenerClosed
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		r := l.take()
		if r == nil {
			continue
		}
		// Linux would accept an MTU that its link cannot carry, and fail at the first full packet.
		if mtu, err := r.path.mtu(context.WithoutCancel(ctx)); err != nil {
			r.refuse(wire.ReasonNoResources, nil)
		} else if mtu < r.message.MTU {
			r.refuse(wire.ReasonMTU, nil)
		} else {
			r.largestMTU = mtu
			return r, nil
		}
	}
}

// take returns the oldest request that its sender still wants, with a hold on a socket, or nil.
func (l *listener) take() *request {
	d := l.device
	d.mu.Lock()
	defer d.mu.Unlock()
	for len(l.queue) > 0 {
		r := l.queue[0]
		l.queue[0], l.queue = nil, l.queue[1:]
		if r.withdrawn {
			d.retire(r)
			continue
		}
		r.socket = l.socket
		r.socket.users++
		l.signal()
		return r
	}
	return nil
}

// Close refuses waiting requests as if nobody had been listening, which is worth another try.
func (l *listener) Close() error {
	d := l.device
	d.mu.Lock()
	isOpen, waiting := d.listeners[l.service] == l, l.queue
	l.queue = nil
	if isOpen {
		delete(d.listeners, l.service)
	}
	for _, r := range waiting {
		delete(d.requests, r.key)
	}
	d.mu.Unlock()
	if !isOpen {
		return provider.ErrListenerClosed
	}
	close(l.closed)
	for _, r := range waiting {
		_ = l.socket.sendMessage(r.path, rejection(&r.message, wire.ReasonNoListener)) // or else a repeat gets one
	}
	l.socket.release()
	return nil
}
