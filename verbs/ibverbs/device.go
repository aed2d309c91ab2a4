//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/spin"
)

// The vendor IDs of Linux's software devices, whose quirks this package hides.
const (
	vendorSiw = 0x626d74
	vendorRxe = 0xffffff
)

// A device has a context of its own, apart from librdmacm's. So its events come here, and it can
// let go when the device is removed.
type device struct {
	seal.Provider
	provider *Provider
	info     verbs.DeviceInfo
	index    C.int
	vendor   uint32
	// followsFlowLabel says that the driver derives a connection's UDP source port from its flow label.
	followsFlowLabel bool
	ports            int
	usage            provider.Usage
	spinners         spin.Spinners

	lastVector atomic.Uint32
	// steps has a token for each loop that is in C.
	steps chan struct{}

	// numaNode is negative if it is not known.
	numaNode          int
	srqDepth, srqSGEs int
	resizesSRQs       bool

	context           *C.struct_ibv_context
	channel           *C.struct_ibv_comp_channel
	filler            *C.struct_ibv_cq
	asyncPump, cqPump *pump

	// alive ends, with the cause, when the device has gone.
	alive context.Context
	die   context.CancelCauseFunc

	mu  sync.Mutex
	cqs map[uintptr]*cq
	qps map[uint32]*qp
}

var errNoConnections = errors.New("it has no reliable connections, as is so of EFA and usNIC")

func openDevice(p *Provider, name string, found *C.struct_ibv_device) (*device, error) {
	d := &device{provider: p, index: C.krp_device_index(found), cqs: make(map[uintptr]*cq), qps: make(map[uint32]*qp)}
	d.alive, d.die = context.WithCancelCause(context.Background())
	d.steps = make(chan struct{}, maxSteps)
	if found.transport_type != C.IBV_TRANSPORT_IB && found.transport_type != C.IBV_TRANSPORT_IWARP {
		return nil, errNoConnections
	}
	var err error
	d.context, err = C.ibv_open_device(found)
	if d.context == nil {
		return nil, cmp.Or(err, error(unix.EIO))
	}
	err = d.describe(name, found.transport_type == C.IBV_TRANSPORT_IWARP)
	if err == nil {
		err = d.startEvents()
	}
	if err != nil {
		_ = d.close()
		return nil, err
	}
	d.createFiller()
	return d, nil
}

func (d *device) describe(name string, iwarp bool) error {
	var attr C.struct_ibv_device_attr
	var port C.struct_ibv_port_attr
	if err := codeError(C.ibv_query_device(d.context, &attr)); err != nil {
		return err
	}
	if err := codeError(C.krp_query_port(d.context, 1, &port)); err != nil {
		return err
	}
	d.vendor, d.ports = uint32(attr.vendor_id), int(attr.phys_port_cnt)
	d.followsFlowLabel = followsFlowLabel(d.vendor, uint32(attr.vendor_part_id), kernelRelease())
	d.info = verbs.DeviceInfo{
		Name: name, Provider: "ibverbs", Transport: verbs.InfiniBand, ReadSinkAccess: verbs.LocalWrite,
		Firmware: C.GoString(&attr.fw_ver[0]), GUID: binary.BigEndian.Uint64((*[8]byte)(unsafe.Pointer(&attr.node_guid))[:]),
		Limits: verbs.Limits{
			QueueDepth: int(attr.max_qp_wr), CQDepth: int(attr.max_cqe), SGEs: int(attr.max_sge),
			ReadSGEs:    max(int(attr.max_sge_rd), 1),
			Reads:       int(min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, 128)),
			MessageSize: int(min(port.max_msg_sz, 1<<31-1)), ConnectData: 56, AcceptData: 196, RejectData: 148,
		},
	}
	switch {
	case iwarp:
		d.info.Transport, d.info.ReadSinkAccess = verbs.IWARP, verbs.LocalWrite|verbs.RemoteWrite
		d.info.Limits.ConnectData, d.info.Limits.AcceptData = 251, 251
	case port.link_layer == C.IBV_LINK_LAYER_ETHERNET:
		d.info.Transport = verbs.RoCE
	}
	if d.hasWindows() {
		d.info.Features |= verbs.MemoryWindows | verbs.Invalidation | verbs.SendInvalidation
	}
	// Of these extensions a user program gets no more than this.
	if attr.device_cap_flags&C.IBV_DEVICE_MEM_MGT_EXTENSIONS != 0 {
		d.info.Features |= verbs.SendInvalidation
	}
	if !iwarp {
		d.info.Features |= verbs.ImmediateData | verbs.ManualConnect | verbs.Datagrams
	}
	if !iwarp && attr.atomic_cap != C.IBV_ATOMIC_NONE {
		d.info.Features |= verbs.Atomics
	}
	d.numaNode = -1
	if node, known := sysfs.Device(name).NUMANode(); known {
		d.numaNode = node
	}
	d.srqDepth, d.srqSGEs = int(attr.max_srq_wr), int(attr.max_srq_sge)
	d.resizesSRQs = attr.device_cap_flags&C.IBV_DEVICE_SRQ_RESIZE != 0
	if attr.max_srq > 0 {
		d.info.Features |= verbs.SharedReceiveQueue
	}
	return nil
}

// hasWindows tries one, since the kernel's flag is set for bnxt_re, which has none, and clear for irdma, which has.
func (d *device) hasWindows() bool {
	domain := C.ibv_alloc_pd(d.context)
	if domain == nil {
		return false
	}
	defer C.ibv_dealloc_pd(domain)
	trial := C.ibv_alloc_mw(domain, C.IBV_MW_TYPE_2)
	if trial != nil {
		C.ibv_dealloc_mw(trial)
	}
	return trial != nil
}

// isSoftware reports whether the device is one of Linux's own, which send no event when they are removed.
func (d *device) isSoftware() bool { return d.vendor == vendorSiw || d.vendor == vendorRxe }

// close gives EBUSY while the device has objects.
func (d *device) close() error {
	if err := d.usage.Close("device " + d.info.Name); err != nil {
		return err
	}
	d.die(provider.ErrClosed("device"))
	d.asyncPump.stop()
	d.cqPump.stop()
	if d.filler != nil {
		C.ibv_destroy_cq(d.filler)
	}
	if d.channel != nil {
		C.ibv_destroy_comp_channel(d.channel)
	}
	C.ibv_close_device(d.context)
	return nil
}

// acquire keeps the device open for a new object.
func (d *device) acquire() error {
	if err := context.Cause(d.alive); err != nil {
		return err
	}
	return d.usage.Acquire("device")
}

func (d *device) Info() verbs.DeviceInfo { return d.info }

// codeError converts the result of an ibv_* call, or of glue.h.
func codeError(code C.int) error {
	if code == 0 {
		return nil
	}
	return syscall.Errno(max(code, -code))
}

// cannot explains the failure of a constructor, whose errno may be stale or missing.
func (d *device) cannot(what string, cause error) error {
	cause = cmp.Or(context.Cause(d.alive), cause, error(unix.EIO))
	err := fmt.Errorf("%s cannot %s: %w", d.info.Name, what, cause)
	var limit unix.Rlimit
	if (errors.Is(cause, unix.ENOMEM) || errors.Is(cause, unix.EPERM)) &&
		unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
		return fmt.Errorf("%w; locked memory is limited to %d KiB: raise that with ulimit -l, or LimitMEMLOCK= in systemd", err, limit.Cur>>10)
	}
	return err
}

// destroyed converts the result of a destructor. On a device that has gone, its object has too.
func (d *device) destroyed(what string, code C.int) error {
	if err := codeError(code); err != nil && d.alive.Err() == nil {
		return fmt.Errorf("%s cannot free the %s: %w", d.info.Name, what, err)
	}
	return nil
}
