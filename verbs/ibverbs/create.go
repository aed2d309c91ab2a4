//go:build ibverbs

package ibverbs

// A device does not tell how much inline data it takes, and the depth that it tells may be too high: a
// ConnectX counts blocks, of which a request takes at least four. Only trying shows what a QP can have.

// #include "glue.h"
import "C"

import (
	"cmp"
	"errors"
	"sort"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
)

type queueSizes struct{ sends, receives, sges, inline int }

// create gives up inline data before it gives up depth.
func (q *qp) create(sizes queueSizes) (err error) {
	q.c, err = q.tryCreate(sizes)
	if err != nil && sizes.inline > 0 {
		sizes.inline = q.largest(sizes.inline, sizes, func(s *queueSizes, n int) { s.inline = n })
		q.c, err = q.tryCreate(sizes)
	}
	if errors.Is(err, unix.EINVAL) {
		if most := q.largest(sizes.sends, sizes, func(s *queueSizes, n int) { s.sends = n }); most > 0 {
			return &verbs.DepthError{Asked: sizes.sends, Most: most}
		}
	}
	if err != nil {
		return err
	}
	q.number, q.maxInline = uint32(q.c.qp_num), sizes.inline

	// Receives can be posted from state INIT on. Connecting sets the real port and rights.
	state := C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT, port_num: 1}
	mask := C.int(C.IBV_QP_STATE | C.IBV_QP_ACCESS_FLAGS)
	if q.isDatagram {
		mask = C.IBV_QP_STATE | C.IBV_QP_QKEY
	}
	if q.device.info.Transport != verbs.IWARP {
		mask |= C.IBV_QP_PORT | C.IBV_QP_PKEY_INDEX
	}
	if err = codeError(C.ibv_modify_qp(q.c, &state, mask)); err != nil {
		C.ibv_destroy_qp(q.c)
	}
	return err
}

// largest returns the highest value below refused with which a QP can be made, or 0.
func (q *qp) largest(refused int, sizes queueSizes, set func(*queueSizes, int)) int {
	return sort.Search(refused-1, func(below int) bool {
		set(&sizes, below+1)
		trial, err := q.tryCreate(sizes)
		if err == nil {
			C.ibv_destroy_qp(trial)
		}
		return err != nil
	})
}

func (q *qp) tryCreate(sizes queueSizes) (*C.struct_ibv_qp, error) {
	attr := C.struct_ibv_qp_init_attr{send_cq: q.sendCQ.c, recv_cq: q.recvCQ.c, qp_type: C.IBV_QPT_RC}
	attr.cap = C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(q.device.withRoomForEmptyWrites(sizes.sends)), max_recv_wr: C.uint32_t(max(sizes.receives, 1)),
		max_send_sge: C.uint32_t(sizes.sges), max_recv_sge: C.uint32_t(sizes.sges), max_inline_data: C.uint32_t(sizes.inline),
	}
	if q.isDatagram {
		attr.qp_type = C.IBV_QPT_UD
	}
	if q.srq != nil {
		attr.srq = q.srq.c
	}
	created, err := C.ibv_create_qp(q.pd.c, &attr)
	if created == nil {
		return nil, cmp.Or(err, error(unix.EIO))
	}
	return created, nil
}
