//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"math"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// maxRefusals is how many refused requests may wait for their ids to be destroyed. Past it the
// events wait in the kernel, whose own backlog then refuses.
const maxRefusals = 4096

// A connectionManager is the one event channel of all ids, and the goroutine that hands its events
// out. That serves every device, so it leaves all calls of a driver, which may be stuck, to others.
type connectionManager struct {
	channel *C.struct_rdma_event_channel
	pump    *pump
	usage   provider.Usage
	// refusals has the requests that nobody took, for a second goroutine to destroy.
	refusals chan *C.struct_rdma_cm_id
	refusing sync.WaitGroup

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
	// tos is the type of service that the id has been given, or that a request has from its listener. It may be nil.
	tos *uint8

	mu        sync.Mutex
	handler   cmHandler
	destroyed bool
}

// A cmHandler takes an id's events on the manager's goroutine, so it must not call a driver, nor
// take a lock that is held over such a call. It reports whether it has kept the event's child.
type cmHandler func(cmEvent) (keptChild bool)

// eventPanic is the kind of an event that tells of a panic in the handling of another.
const eventPanic = math.MaxUint32

type cmEvent struct {
	kind     uint32
	status   int
	child    *cmID // of a connect request
	ird, ord int
	data     []byte
	// destination is what the resolution of a datagram QP has found.
	destination destination
	panicked    error // of an eventPanic
}

func (e cmEvent) String() string {
	return C.GoString(C.rdma_event_str(e.kind)) + ", status " + strconv.Itoa(e.status)
}

func startConnectionManager() (*connectionManager, error) {
	channel, err := C.rdma_create_event_channel()
	if channel == nil {
		return nil, cmp.Or(err, error(unix.EIO))
	}
	cm := &connectionManager{channel: channel, ids: make(map[uintptr]*cmID), refusals: make(chan *C.struct_rdma_cm_id, maxRefusals)}
	if cm.pump, err = startPump(int(channel.fd), cm.dispatch, func(error) {}); err != nil {
		C.rdma_destroy_event_channel(channel)
		return nil, err
	}
	cm.refusing.Go(func() {
		for refused := range cm.refusals {
			C.rdma_destroy_id(refused)
		}
	})
	return cm, nil
}

func (cm *connectionManager) close() error {
	if err := cm.usage.Close("connection manager"); err != nil {
		return err
	}
	cm.pump.stop()
	close(cm.refusals)
	cm.refusing.Wait()
	C.rdma_destroy_event_channel(cm.channel)
	return nil
}

func (cm *connectionManager) dispatch() syscall.Errno {
	var raw C.struct_krp_cm_event
	if code := C.krp_next_cm_event(cm.channel, &raw); code != 0 {
		return syscall.Errno(code)
	}
	cm.mu.Lock()
	id := cm.ids[uintptr(raw.serial)]
	cm.mu.Unlock()
	defer provider.Recover(func(cause error) { id.deliver(cmEvent{kind: eventPanic, panicked: cause}) })

	event := cmEvent{
		kind: raw._type, status: int(raw.status), ird: int(raw.ird), ord: int(raw.ord),
		data:        C.GoBytes(unsafe.Pointer(&raw.data), C.int(raw.data_len)),
		destination: destination{route: raw.ah, qpn: uint32(raw.qpn), qkey: uint32(raw.qkey)},
	}
	if raw.child != nil {
		event.child, _ = cm.register()
		if event.child == nil {
			cm.refusals <- raw.child
			return 0
		}
		event.child.c = raw.child
		C.krp_set_serial(raw.child, C.uintptr_t(event.child.serial))
	}
	if keptChild := id.deliver(event); !keptChild && event.child != nil {
		event.child.unregister()
		cm.refusals <- raw.child
	}
	return 0
}

// handOver has handler take the events that are queued, and all later ones on the manager's goroutine.
func (id *cmID) handOver(handler cmHandler) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.handler = handler
	for len(id.events) > 0 && !id.destroyed {
		handler(<-id.events)
	}
}

// deliver gives an event to the id's handler or its queue. id may be nil.
func (id *cmID) deliver(event cmEvent) (keptChild bool) {
	if id == nil {
		return false
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	switch {
	case id.destroyed:
	case id.handler != nil:
		return id.handler(event)
	case len(id.events) < cap(id.events):
		id.events <- event
	}
	return false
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

func (cm *connectionManager) newID(datagram bool) (*cmID, error) {
	id, err := cm.register()
	if err != nil {
		return nil, err
	}
	var created *C.struct_rdma_cm_id
	space := uint32(C.RDMA_PS_TCP)
	if datagram {
		space = C.RDMA_PS_UDP
	}
	if err := codeError(C.krp_create_id(cm.channel, &created, C.uintptr_t(id.serial), space)); err != nil {
		id.destroy()
		return nil, err
	}
	id.c = created
	return id, nil
}

// destroy frees the id, which refuses a request that has not been answered. Once it has returned, the
// handler is called no more. id may be nil.
func (id *cmID) destroy() {
	if id == nil {
		return
	}
	id.mu.Lock()
	id.destroyed = true
	id.mu.Unlock()
	if id.c != nil {
		C.rdma_destroy_id(id.c)
	}
	id.unregister()
}

func (id *cmID) unregister() {
	id.cm.mu.Lock()
	delete(id.cm.ids, id.serial)
	id.cm.mu.Unlock()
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

// setTOS leaves the host's default alone if tos is nil.
func (id *cmID) setTOS(tos *uint8) error {
	if tos == nil {
		return nil
	}
	id.tos = new(*tos)
	return id.setOption(C.RDMA_OPTION_ID_TOS, []byte{*tos})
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

func (id *cmID) isDatagram() bool       { return id.c.ps == C.RDMA_PS_UDP }
func (id *cmID) port() int              { return int(id.c.port_num) }
func (id *cmID) local() netip.AddrPort  { return addrPortOf(C.rdma_get_local_addr(id.c)) }
func (id *cmID) remote() netip.AddrPort { return addrPortOf(C.rdma_get_peer_addr(id.c)) }
