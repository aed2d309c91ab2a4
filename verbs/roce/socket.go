package roce

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/roce/internal/wire"
)

// A socket is UDP port 4791 of one address, or of a wildcard.
type socket struct {
	device *device
	// addr is the key of the socket. own is its bare address, and its link.
	addr   netip.Addr
	own    path
	fd     int
	polled *soft.PolledSocket
	// buffer is the size of the receive buffer, and usualBuffer what every roce0 on this machine has at least.
	buffer, usualBuffer int
	hasGSO              bool
	// hasErrors says that a call has failed, perhaps for an ICMP error that is still to be read.
	hasErrors atomic.Bool

	// The device's lock guards these. lingering counts the QPs that wait for a DREP.
	users, lingering int
	quiet            sync.Cond
	windows          map[netip.Addr]*window

	backlog backlog

	// mu is held by whoever receives.
	mu sync.Mutex
	receiver
}

func wildcardOf(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// socketFor returns the socket at which packets for addr arrive, or nil. The caller holds the lock.
func (d *device) socketFor(addr netip.Addr) *socket {
	if s := d.sockets[addr]; s != nil {
		return s
	}
	return d.sockets[wildcardOf(addr)]
}

// acquire returns a socket for addr, binding one if need be. The caller must release it.
// mayShadow lets it take addr from under the wildcard of another process of the same user.
func (d *device) acquire(addr netip.Addr, mayShadow bool) (*socket, error) {
	d.binding.Lock()
	defer d.binding.Unlock()
	var overlapped []*socket
	d.mu.Lock()
	s := d.socketFor(addr)
	if s != nil {
		s.users++
	} else if addr.IsUnspecified() {
		for _, other := range d.sockets {
			overlapped = append(overlapped, other)
		}
	}
	d.mu.Unlock()
	if s != nil {
		return s, nil
	}

	s = &socket{device: d, addr: addr, own: path{local: addr.WithZone(""), link: linkInKey(addr)}, users: 1, windows: make(map[netip.Addr]*window)}
	s.quiet.L = &d.mu
	_, err := inet.Bind(context.Background(), func() (*socket, error) { return s, s.open(overlapped, mayShadow) })
	if errors.Is(err, unix.EADDRINUSE) {
		err = fmt.Errorf("UDP port %d of %v is taken (%w), perhaps by another krpingd or by the rdma_rxe module; "+
			"each process that uses roce0 needs its own source address (src=), and must not listen on a wildcard address", wire.Port, addr, err)
		return nil, errno.Tag(err, verbs.ErrRoCEPortTaken)
	} else if err != nil {
		return nil, fmt.Errorf("cannot bind UDP port %d of %v: %w", wire.Port, addr, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sockets[addr] = s
	return s, nil
}

// release lets go of the socket. Its last user waits for the disconnects that are under way, and closes it.
func (s *socket) release() {
	d := s.device
	for done := false; !done; {
		d.mu.Lock()
		for s.users == 1 && s.lingering > 0 {
			s.quiet.Wait()
		}
		done = s.users > 1
		if done {
			s.users--
		}
		d.mu.Unlock()
		done = done || s.closeIfUnused()
	}
}

func (s *socket) closeIfUnused() bool {
	d := s.device
	d.binding.Lock()
	defer d.binding.Unlock()
	d.mu.Lock()
	unused := s.users == 1 && s.lingering == 0
	if unused {
		delete(d.sockets, s.addr)
	}
	d.mu.Unlock()
	if !unused {
		return false
	}
	s.mu.Lock()
	s.polled.Stop()
	_ = unix.Close(s.fd)
	s.batch.release()
	s.batch = nil
	s.mu.Unlock()
	s.polled.Release()
	return true
}

// linger keeps the socket open for a QP that its owner may close, until a call with -1.
func (s *socket) linger(change int) {
	s.device.mu.Lock()
	defer s.device.mu.Unlock()
	s.lingering += change
	s.quiet.Broadcast()
}
