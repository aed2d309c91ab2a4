//go:build ibverbs

package ibverbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// An srq keeps its records in slots, because its receives complete in any order.
type srq struct {
	seal.Provider
	pd    *pd
	usage provider.Usage

	mu     sync.Mutex
	c      *C.struct_ibv_srq // nil once closed
	ids    []uint64
	vacant []uint32
	batch
}

func (p *pd) CreateSRQ(depth, sges int) (verbs.SRQ, error) {
	d := p.device
	if err := cmp.Or(
		d.info.Require(verbs.SharedReceiveQueue),
		provider.CheckRange("SRQ depth", depth, 1, d.srqDepth),
		provider.CheckRange("SGE count", sges, 1, d.srqSGEs),
	); err != nil {
		return nil, err
	}
	if err := p.usage.Acquire("PD"); err != nil {
		return nil, err
	}
	attr := C.struct_ibv_srq_init_attr{attr: C.struct_ibv_srq_attr{max_wr: C.uint32_t(depth), max_sge: C.uint32_t(sges)}}
	c, err := C.ibv_create_srq(p.c, &attr)
	if c == nil {
		p.usage.Release()
		return nil, d.cannot("create an SRQ", err)
	}
	s := &srq{pd: p, c: c, ids: make([]uint64, depth), batch: p.newBatch(depth, sges, C.sizeof_struct_ibv_recv_wr)}
	for slot := range uint32(depth) {
		s.vacant = append(s.vacant, slot)
	}
	return s, nil
}

func (s *srq) PostRecv(requests []verbs.RecvRequest) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.c == nil {
		return 0, provider.ErrClosed("SRQ")
	}
	s.reset()
	var err error
	for i, request := range requests {
		_, err = provider.Measure(request.Local, s.maxSGEs, s.pd.device.info.Limits.MessageSize)
		if err == nil && i == len(s.vacant) {
			err = provider.ErrRecvQueueFull
		}
		if err != nil {
			break
		}
		slot := s.vacant[len(s.vacant)-1-i]
		s.ids[slot] = request.ID
		s.addReceive(s.pd.device, idSharedRecv|C.uint64_t(slot), request.Local)
	}
	if len(s.work) == 0 {
		return 0, err
	}
	posted := C.krp_post_recv(nil, s.c, &s.work[0], C.int(len(s.work)), unsafe.SliceData(s.sges), (*C.struct_ibv_recv_wr)(s.wrs))
	if posted.code != 0 {
		err = s.pd.device.cannot("take the receive", codeError(posted.code))
	}
	s.vacant = s.vacant[:len(s.vacant)-int(posted.count)]
	return int(posted.count), err
}

func (s *srq) Grow(depth int) error {
	d := s.pd.device
	if err := provider.CheckRange("SRQ depth", depth, 1, d.srqDepth); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.c == nil:
		return provider.ErrClosed("SRQ")
	case depth <= len(s.ids):
		return nil
	case !d.resizesSRQs:
		return d.cannot("resize an SRQ", unix.EOPNOTSUPP)
	}
	if err := codeError(C.ibv_modify_srq(s.c, &C.struct_ibv_srq_attr{max_wr: C.uint32_t(depth)}, C.IBV_SRQ_MAX_WR)); err != nil {
		return d.cannot("resize an SRQ", err)
	}
	for len(s.ids) < depth {
		s.vacant, s.ids = append(s.vacant, uint32(len(s.ids))), append(s.ids, 0)
	}
	s.free()
	s.batch = s.pd.newBatch(depth, s.maxSGEs, C.sizeof_struct_ibv_recv_wr)
	return nil
}

// release frees the slot of a receive that has completed, and returns its ID.
func (s *srq) release(slot uint32) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vacant = append(s.vacant, slot)
	return s.ids[slot]
}

func (s *srq) Close() error {
	if err := s.usage.Close("SRQ"); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.pd.usage.Release()
	destroyed := s.c
	s.c = nil
	s.free()
	return s.pd.device.destroyed("SRQ", C.ibv_destroy_srq(destroyed))
}
