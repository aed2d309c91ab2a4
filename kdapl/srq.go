package kdapl

import (
	"sync"

	"github.com/krpingd/krpingd/verbs"
)

// An SRQ (shared receive queue) holds the receives of the EPs that name it. Each completes on the
// receive EVD of the EP that took it.
type SRQ struct {
	handle
	pz    *PZ
	queue verbs.SRQ

	mu   sync.Mutex
	attr SRQAttr
	// Receives complete in any order, so each has a slot.
	cookies []uint64
	vacant  []int
	list    []verbs.SGE
	request [1]verbs.RecvRequest
}

// SRQAttr is the sizes of an SRQ.
type SRQAttr struct {
	RecvDTOs, Segments int
	// LowWatermark, unless 0, asks for one [SRQLowWatermark] event, when the program takes a
	// completion that leaves fewer receives than this. It is 0 again after that.
	LowWatermark int
}

// SRQInfo describes an SRQ.
type SRQInfo struct {
	PZ *PZ
	SRQAttr
	// Outstanding counts the receives that are posted, and have not reached an EVD.
	Outstanding int
}

func (srq *SRQ) identify() (*handle, kind) {
	if srq == nil {
		return nil, kindSRQ
	}
	return &srq.handle, kindSRQ
}

// CreateSRQ makes a shared receive queue.
func (pz *PZ) CreateSRQ(attr SRQAttr) (*SRQ, error) {
	ia, err := lock(pz)
	if err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	srq := &SRQ{pz: pz, attr: attr}
	ia.trace.printf("kDAPL: dapl_srq_create(%v, %v, %v, %v)", at(ia), at(pz), at(&srq.attr), at(srq))
	if err := ia.info.Require(verbs.SharedReceiveQueue); err != nil {
		return nil, ia.deviceError("create an SRQ", noSRQ, err)
	}
	if err := ia.checkSRQ(attr); err != nil {
		return nil, badArgument(3).because("%w", err)
	}
	if srq.queue, err = pz.pd.CreateSRQ(attr.RecvDTOs, attr.Segments); err != nil {
		return nil, ia.deviceError("create an SRQ", noSRQ, err)
	}
	pz.users++
	ia.adopt(srq)
	return srq, nil
}

func (ia *IA) checkSRQ(attr SRQAttr) error {
	return firstOutOfRange(
		bounded{"RecvDTOs", attr.RecvDTOs, 1, ia.maxDTOs()},
		bounded{"Segments", attr.Segments, 1, ia.info.Limits.SGEs},
		bounded{"LowWatermark", attr.LowWatermark, 0, attr.RecvDTOs},
	)
}

func (srq *SRQ) outstanding() int { return len(srq.cookies) - len(srq.vacant) }

// PostRecv posts a receive.
func (srq *SRQ) PostRecv(local []Segment, cookie uint64) (err error) {
	if err := checkLive(srq); err != nil {
		return err
	}
	srq.mu.Lock()
	defer srq.mu.Unlock()
	if srq.list, _, err = srq.pz.gather(srq.list[:0], OpRecv, local, srq.attr.Segments); err != nil {
		return err
	}
	if srq.outstanding() >= srq.attr.RecvDTOs {
		return noMemory.because("the SRQ is full, with %d receives", srq.outstanding())
	}
	if len(srq.vacant) == 0 {
		srq.vacant, srq.cookies = append(srq.vacant, len(srq.cookies)), append(srq.cookies, 0)
	}
	slot := srq.vacant[len(srq.vacant)-1]
	srq.request[0] = verbs.RecvRequest{ID: idShared | uint64(slot), Local: srq.list}
	if _, err := srq.queue.PostRecv(srq.request[:]); err != nil {
		return srq.ia.deviceError("take the receive", noMemory, err)
	}
	srq.cookies[slot], srq.vacant = cookie, srq.vacant[:len(srq.vacant)-1]
	return nil
}

// complete frees the slot of a receive, and returns its cookie.
func (srq *SRQ) complete(slot int) uint64 {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	srq.vacant = append(srq.vacant, slot)
	if srq.outstanding() < srq.attr.LowWatermark {
		srq.attr.LowWatermark = 0
		srq.ia.async.post(Event{Number: SRQLowWatermark, SRQ: srq})
	}
	return srq.cookies[slot]
}

// Resize changes how many receives the SRQ holds. Not every device can make one longer.
func (srq *SRQ) Resize(recvDTOs int) error {
	return srq.modify(func(attr *SRQAttr) { attr.RecvDTOs = recvDTOs })
}

// SetLowWatermark sets [SRQAttr.LowWatermark].
func (srq *SRQ) SetLowWatermark(level int) error {
	return srq.modify(func(attr *SRQAttr) { attr.LowWatermark = level })
}

func (srq *SRQ) modify(change func(*SRQAttr)) error {
	ia, err := lock(srq)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	srq.mu.Lock()
	defer srq.mu.Unlock()
	attr := srq.attr
	change(&attr)
	if err := ia.checkSRQ(attr); err != nil {
		return badArgument(2).because("%w", err)
	}
	if attr.RecvDTOs < srq.outstanding() {
		return ErrInvalidState.because("the SRQ holds %d receives, which is more than %d", srq.outstanding(), attr.RecvDTOs)
	}
	if err := srq.queue.Grow(attr.RecvDTOs); err != nil {
		return ia.deviceError("resize the SRQ", noSRQ, err)
	}
	srq.attr = attr
	return nil
}

// Query describes the SRQ.
func (srq *SRQ) Query() (SRQInfo, error) {
	if err := checkLive(srq); err != nil {
		return SRQInfo{}, err
	}
	srq.mu.Lock()
	defer srq.mu.Unlock()
	return SRQInfo{PZ: srq.pz, SRQAttr: srq.attr, Outstanding: srq.outstanding()}, nil
}

// Free frees the SRQ with its receives, unless an EP names it.
func (srq *SRQ) Free() error {
	ia, err := lock(srq)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	if srq.users > 0 {
		return srqInUse.because("%d EPs still use the SRQ", srq.users)
	}
	return srq.release()
}

func (srq *SRQ) release() error {
	srq.ia.trace.printf("kDAPL: dapl_srq_free (%v)", at(srq))
	srq.ia.disown(srq)
	srq.pz.users--
	return srq.ia.closed(kindSRQ, srq.queue.Close())
}
