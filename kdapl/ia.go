package kdapl

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/krpingd/krpingd/verbs"
)

// An IA (interface adapter) is an open adapter.
type IA struct {
	handle
	registry *Registry
	adapter  Adapter
	device   verbs.Device
	info     verbs.DeviceInfo
	trace    tracer
	async    *EVD
	// listening counts the goroutines of the service points.
	listening sync.WaitGroup
	// counts can be read while a call that is stuck in a driver holds mu.
	counts [kindIA]atomic.Int32

	mu      sync.Mutex
	closing bool
	objects [kindIA]map[object]struct{}
	// waits counts the calls that are in [IA.unlocked].
	waits     int
	waitEnded sync.Cond
}

func (ia *IA) identify() (*handle, kind) {
	if ia == nil {
		return nil, kindIA
	}
	return &ia.handle, kindIA
}

// IAConfig describes how to open an adapter. Its zero value will do.
type IAConfig struct {
	// AsyncQueueLen is the length of the async EVD. Zero means 8.
	AsyncQueueLen int
	// Trace, if set, takes the call trace of the IA and its objects, in the words of the 2005 kDAPL.
	// It must not call this package.
	Trace func(line string)
	// Open, if set, returns the device to use in the place of the adapter's, such as one of package fault.
	Open func(verbs.Device) (verbs.Device, error)
}

// Open opens the adapter with that name. The error for an unknown one lists those that there are.
func (r *Registry) Open(name string, config IAConfig) (*IA, error) {
	ia := &IA{registry: r, trace: config.Trace}
	length := cmp.Or(config.AsyncQueueLen, 8)
	ia.trace.printf("DAT: dat_ia_openv(name:%s, async_qlen:%d, ver:1.2, thrd_safe:0)", name, length)
	r.countOpening(name, +1)
	defer r.countOpening(name, -1)
	adapter, found := r.find(name)
	if !found {
		return nil, r.errUnknown(name)
	}
	ia.trace.printf("kDAPL: dapl_ia_open (%s, %d, %v, %v)", name, length, at(&ia.async), at(ia))
	err := ia.open(adapter, length, config.Open)
	ia.trace.returns("dapl_ia_open", err)
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.open = append(r.open, ia)
	return ia, nil
}

func (ia *IA) open(adapter Adapter, asyncLen int, open func(verbs.Device) (verbs.Device, error)) (err error) {
	if adapter.Err != nil {
		return ErrProviderNotFound.because("cannot open adapter %s: %v", adapter.Name, adapter.Err)
	}
	if open != nil {
		if adapter.device, err = open(adapter.device); err != nil {
			return ErrInternal.because("cannot open adapter %s: %w", adapter.Name, err)
		}
	}
	ia.ia, ia.adapter, ia.device, ia.info = ia, adapter, adapter.device, adapter.device.Info()
	ia.waitEnded.L = &ia.mu
	for kind := range ia.objects {
		ia.objects[kind] = make(map[object]struct{})
	}
	ia.async = new(EVD)
	if err := ia.async.open(ia, asyncLen, EVDAsync); err != nil {
		return err
	}
	ia.adopt(ia.async)
	ia.async.users++
	return nil
}

// IAInfo describes an open adapter, and gives the largest values that it accepts.
type IAInfo struct {
	Adapter
	Transport verbs.Transport
	// AsyncEVD gets the events that belong to no other EVD.
	AsyncEVD *EVD

	MaxQueueLen     int // of an EVD
	MaxDTOs         int // in one queue of an EP, or in an SRQ
	MaxSegments     int // in one DTO
	MaxReadSegments int // in one RDMA Read
	MaxReads        int // in flight on an EP, each way
	MaxMessageSize  int
	MaxPrivateData  int // in a request. An acceptance may carry at least as much.

	// ReadSink is the privileges that the local memory of an RDMA Read needs.
	ReadSink         Privileges
	HasRMRs, HasSRQs bool
}

// Query describes the IA.
func (ia *IA) Query() (info IAInfo, err error) {
	if _, err := lock(ia); err != nil {
		return info, err
	}
	defer ia.mu.Unlock()
	ia.query(&info, at(&info.AsyncEVD), at(&info.Adapter))
	return info, nil
}

func (ia *IA) query(info *IAInfo, asyncWanted, attrWanted pointer) {
	ia.trace.printf("kDAPL: dapl_ia_query (%v, %v, %v, %v)", at(ia), asyncWanted, attrWanted, at(&info.Transport))
	limits := ia.info.Limits
	*info = IAInfo{
		Adapter: ia.adapter, Transport: ia.info.Transport, AsyncEVD: ia.async,
		MaxQueueLen: limits.CQDepth, MaxDTOs: ia.maxDTOs(), MaxSegments: limits.SGEs, MaxReadSegments: limits.ReadSGEs,
		MaxReads: limits.Reads, MaxMessageSize: limits.MessageSize, MaxPrivateData: limits.ConnectData,
		ReadSink: ia.readSink(), HasRMRs: ia.info.Features.Has(verbs.MemoryWindows), HasSRQs: ia.info.Features.Has(verbs.SharedReceiveQueue),
	}
	info.Addrs = slices.Clone(info.Addrs)
	ia.trace.returns("dapl_ia_query", nil)
}

// maxDTOs leaves a place for the marker of a graceful disconnect.
func (ia *IA) maxDTOs() int { return ia.info.Limits.QueueDepth - 1 }

// CloseFlag says how to close an IA or end a connection.
type CloseFlag uint8

// The ways of closing.
const (
	Abrupt CloseFlag = iota
	Graceful
)

func (f CloseFlag) check() error {
	if f > Graceful {
		return badArgument(2).because("the flag %d is neither Abrupt nor Graceful", f)
	}
	return nil
}

// Close closes the IA. If it still has objects, [Graceful] refuses and [Abrupt] frees them. It
// waits for running upcalls, so an upcall must not call it.
func (ia *IA) Close(flag CloseFlag) error {
	evds, err := ia.beginClose(flag)
	if err != nil {
		return err
	}
	for o := range evds {
		if evd, ok := o.(*EVD); ok {
			evd.endUpcalls()
		}
	}
	err = ia.finishClose()
	ia.listening.Wait()

	r := ia.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	r.open = slices.DeleteFunc(r.open, func(other *IA) bool { return other == ia })
	return err
}

// beginClose makes the IA refuse all calls but posts, and returns its EVDs.
func (ia *IA) beginClose(flag CloseFlag) (map[object]struct{}, error) {
	if _, err := lock(ia); err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	ia.trace.printf("DAT: dat_ia_close(ia:%s, flags:%d)", at(ia).low(), flag)
	var info IAInfo
	ia.query(&info, 0, 0)
	ia.trace.printf("kDAPL: dapl_ia_close (%v, %d)", at(ia), flag)
	if err := flag.check(); err != nil {
		return nil, err
	}
	for k := kindRMR; flag == Graceful && k < kindIA; k++ {
		left := len(ia.objects[k])
		if k == kindEVD {
			left-- // the async EVD
		}
		if left > 0 {
			return nil, iaInUse.because("adapter %s still has an object to free: %d %v", info.Name, left, k)
		}
	}
	ia.closing = true
	return maps.Clone(ia.objects[kindEVD]), nil
}

// finishClose frees the objects, once the calls that began before the close have returned.
func (ia *IA) finishClose() error {
	ia.mu.Lock()
	defer ia.mu.Unlock()
	for ia.waits > 0 {
		ia.waitEnded.Wait()
	}
	return ia.release()
}

func (ia *IA) release() (err error) {
	// With every connection ended first, the EPs wait for their peers side by side.
	for o := range ia.objects[kindEP] {
		if ep, ok := o.(*EP); ok {
			ia.unlocked(func() { ep.abort(disconnected()) })
		}
	}
	delete(ia.objects[kindEVD], ia.async)
	for _, objects := range ia.objects {
		for o := range objects {
			err = cmp.Or(err, o.release())
		}
	}
	ia.freed.Store(true)
	return cmp.Or(err, ia.async.release())
}
