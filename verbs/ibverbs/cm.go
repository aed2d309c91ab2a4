//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// A connectionManager is the one event channel of all ids, and the goroutine that hands its events out.
type connectionManager struct {
	channel *C.struct_rdma_event_channel
	pump    *pump
	usage   provider.Usage

	mu         sync.Mutex
	lastSerial uintptr
	ids        map[uintptr]*cmID
}

// A cmID is a listener, a request or a connection.
type cmID struct {
	cm     *connectionManager
	c      *C.struct_rdma_cm_id
	serial uintptr
	// events has those of the handshake, of which there are never more than it holds.
	events chan cmEvent

	mu      sync.Mutex
	handler func(cmEvent)
}

type cmEvent struct {
	kind     uint32
	status   int
	child    *cmID // of a connect request
	ird, ord int
	data     []byte
}

func (e cmEvent) String() string {
	return C.GoString(C.rdma_event_str(e.kind)) + ", status " + strconv.Itoa(e.status)
}

func startConnectionManager() (*connectionManager, error) {
	channel, err := C.rdma_create_event_channel()
	if channel == nil {
		return nil, cmp.Or(err, error(unix.EIO))
	}
	cm := &connectionManager{channel: channel, ids: make(map[uintptr]*cmID)}
	if cm.pump, err = startPump(int(channel.fd), cm.dispatch, func(syscall.Errno) {}); err != nil {
		C.rdma_destroy_event_channel(channel)
		return nil, err
	}
	return cm, nil
}

func (cm *connectionManager) close() error {
	if err := cm.usage.Close("connection manager"); err != nil {
		return err
	}
	cm.pump.stop()
	C.rdma_destroy_event_channel(cm.channel)
	return nil
}

func (cm *connectionManager) dispatch() syscall.Errno {
	var raw C.struct_krp_cm_event
	if code := C.krp_next_cm_event(cm.channel, &raw); code != 0 {
		return syscall.Errno(code)
	}
	event := cmEvent{
		kind: raw._type, status: int(raw.status), ird: int(raw.ird), ord: int(raw.ord),
		data: C.GoBytes(unsafe.Pointer(&raw.data), C.int(raw.data_len)),
	}
	if raw.child != nil {
		event.child, _ = cm.register()
		if event.child == nil {
			C.rdma_destroy_id(raw.child)
			return 0
		}
		event.child.c = raw.child
		C.krp_set_serial(raw.child, C.uintptr_t(event.child.serial))
	}

	cm.mu.Lock()
	id := cm.ids[uintptr(raw.serial)]
	cm.mu.Unlock()
	if id == nil {
		event.child.destroy()
	} else {
		id.deliver(event)
	}
	return 0
}

// handOver has handler take the events that are queued, and all later ones on the manager's goroutine.
func (id *cmID) handOver(handler func(cmEvent)) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.handler = handler
	for len(id.events) > 0 {
		handler(<-id.events)
	}
}

func (id *cmID) deliver(event cmEvent) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.handler != nil {
		id.handler(event)
		return
	}
	select {
	case id.events <- event:
	default:
	}
}

func (cm *connectionManager) register() (*cmID, error) {
	if err := cm.usage.Acquire("provider"); err != nil {
		return nil, err
	}
	cm.mu.Lock()
	defer cm.mu.Unlock()
	cm.lastSerial++
	id := &cmID{cm: cm, serial: cm.lastSerial, events: make(chan cmEvent, 8)}
	cm.ids[id.serial] = id
	return id, nil
}

func (cm *connectionManager) newID() (*cmID, error) {
	id, err := cm.register()
	if err != nil {
		return nil, err
	}
	var created *C.struct_rdma_cm_id
	if err := codeError(C.krp_create_id(cm.channel, &created, C.uintptr_t(id.serial))); err != nil {
		id.destroy()
		return nil, err
	}
	id.c = created
	return id, nil
}

// destroy also refuses a request that has not been answered. id may be nil.
func (id *cmID) destroy() {
	if id == nil {
		return
	}
	id.cm.mu.Lock()
	delete(id.cm.ids, id.serial)
	id.cm.mu.Unlock()
	if id.c != nil {
		C.rdma_destroy_id(id.c)
	}
	id.cm.usage.Release()
}

// callError converts the two results of an rdma_* call. errno may be stale after a success.
func callError(result C.int, err error) error {
	if result == 0 {
		return nil
	}
	return cmp.Or(err, error(unix.EIO))
}

func (id *cmID) setOption(name C.int, value []byte) error {
	result, err := C.rdma_set_option(id.c, C.RDMA_OPTION_ID, name, unsafe.Pointer(&value[0]), C.size_t(len(value)))
	return callError(result, err)
}

func (id *cmID) bind(local netip.AddrPort) error {
	if local.Addr().Is6() {
		if err := id.setOption(C.RDMA_OPTION_ID_AFONLY, binary.NativeEndian.AppendUint32(nil, 1)); err != nil {
			return err
		}
	}
	result, err := C.rdma_bind_addr(id.c, sockaddrOf(local))
	return callError(result, err)
}

// deviceName is empty for a wildcard, and for loopback.
func (id *cmID) deviceName() string {
	if id.c.verbs == nil {
		return ""
	}
	return C.GoString(C.ibv_get_device_name(id.c.verbs.device))
}

func (id *cmID) port() int              { return int(id.c.port_num) }
func (id *cmID) local() netip.AddrPort  { return addrPortOf(C.rdma_get_local_addr(id.c)) }
func (id *cmID) remote() netip.AddrPort { return addrPortOf(C.rdma_get_peer_addr(id.c)) }

// sockaddrOf returns nil for no address.
func sockaddrOf(a netip.AddrPort) *C.struct_sockaddr {
	addr, raw := a.Addr().Unmap(), new(unix.RawSockaddrInet6)
	binary.BigEndian.PutUint16(portBytes(raw), a.Port())
	switch {
	case addr.Is4():
		raw.Family, (*unix.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr = unix.AF_INET, addr.As4()
	case addr.Is6():
		scope, _ := strconv.ParseUint(addr.Zone(), 10, 32)
		raw.Family, raw.Addr, raw.Scope_id = unix.AF_INET6, addr.As16(), uint32(scope)
		if iface, err := net.InterfaceByName(addr.Zone()); err == nil {
			raw.Scope_id = uint32(iface.Index)
		}
	default:
		return nil
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(raw))
}

func addrPortOf(sockaddr *C.struct_sockaddr) netip.AddrPort {
	raw := (*unix.RawSockaddrInet6)(unsafe.Pointer(sockaddr))
	addr := netip.AddrFrom16(raw.Addr).Unmap()
	if raw.Family == unix.AF_INET {
		addr = netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(raw)).Addr)
	} else if addr.IsLinkLocalUnicast() {
		if iface, err := net.InterfaceByIndex(int(raw.Scope_id)); err == nil {
			addr = addr.WithZone(iface.Name)
		}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(portBytes(raw)))
}

func portBytes(raw *unix.RawSockaddrInet6) []byte { return (*[2]byte)(unsafe.Pointer(&raw.Port))[:] }
