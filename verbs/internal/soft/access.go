package soft

import (
	"encoding/binary"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// A Denial is why a key does not allow something. The zero value allows it.
type Denial uint8

// The reasons for a denial.
const (
	Allowed Denial = iota
	InvalidKey
	ForeignKey
	NoRight
	AddressWraps
	OutOfBounds
	StillValid
	WrongKind
)

func (d Denial) String() string {
	return [...]string{
		Allowed:      "is fine",
		InvalidKey:   "is not valid",
		ForeignKey:   "belongs to another connection",
		NoRight:      "lacks the access right",
		AddressWraps: "is used with an address that wraps",
		OutOfBounds:  "does not cover the bytes",
		StillValid:   "is still valid",
		WrongKind:    "is the wrong kind of key",
	}[d]
}

// Hold keeps every key as it is until Release. Memory that [QP.Remote] returns or that
// [PD.CheckLocal] allows may be touched only in between.
func (pd *PD) Hold() { pd.mu.RLock() }

// Release ends a Hold.
func (pd *PD) Release() { pd.mu.RUnlock() }

func (pd *PD) lookup(key verbs.Key) *region {
	if r := *pd.newestFor(key); r != nil && r.valid && r.key == key { // one that is closed is not valid
		return r
	}
	if r := pd.regions[indexOf(key)]; r != nil && r.valid && r.key == key {
		return r
	}
	return nil
}

// Remote returns the memory that this QP's peer names, if it may use it. The caller holds the PD.
func (q *QP) Remote(at verbs.Remote, length int, need verbs.Access) ([]byte, Denial) {
	r := q.PD.lookup(at.Key)
	switch {
	case r == nil:
		return nil, InvalidKey
	case r.owner != nil && r.owner != q:
		return nil, ForeignKey
	case r.access&need != need:
		return nil, NoRight
	case at.Addr+uint64(length) < at.Addr:
		return nil, AddressWraps
	}
	offset, size := at.Addr-r.addr, uint64(len(r.memory))
	if at.Addr < r.addr || offset > size || uint64(length) > size-offset {
		return nil, OutOfBounds
	}
	return r.memory[offset:][:length], Allowed
}

// ChangeWord carries out the peer's atomic operation, and returns what the word was.
func (q *QP) ChangeWord(at verbs.Remote, change func(original uint64) uint64) (uint64, Denial) {
	q.PD.Hold()
	defer q.PD.Release()
	word, denial := q.Remote(at, provider.AtomicLen, verbs.RemoteAtomic)
	if denial != Allowed {
		return 0, denial
	}
	q.PD.device.atomics.Lock()
	defer q.PD.device.atomics.Unlock()
	original := binary.NativeEndian.Uint64(word)
	binary.NativeEndian.PutUint64(word, change(original))
	return original, Allowed
}

// CheckLocal returns the address that an element has in its region, if local work may use it.
// The caller holds the PD.
func (pd *PD) CheckLocal(sge verbs.SGE, need verbs.Access) (uint64, Denial) {
	if sge.Key == localDMAKey || len(sge.Bytes) == 0 {
		return 0, Allowed
	}
	r := pd.lookup(sge.Key)
	switch {
	case r == nil:
		return 0, InvalidKey
	case r.kind == kindWindow:
		return 0, WrongKind
	case r.access&need != need:
		return 0, NoRight
	}
	offset, isInside := r.offsetOf(sge.Bytes)
	if !isInside {
		return 0, OutOfBounds
	}
	return r.addr + offset, Allowed
}

func (g *grant) offsetOf(bytes []byte) (offset uint64, isInside bool) {
	offset = uint64(provider.AddressOf(bytes) - provider.AddressOf(g.memory)) // It is huge if the bytes start too early.
	size := uint64(len(g.memory))
	return offset, offset <= size && uint64(len(bytes)) <= size-offset
}

// Piece returns the element of list that holds byte offset of a message, cut to start at that
// byte and to have at most limit bytes.
func Piece(list []verbs.SGE, offset, limit int) verbs.SGE {
	for i := range list {
		bytes := list[i].Bytes
		if offset < len(bytes) {
			return verbs.SGE{Bytes: bytes[offset:min(offset+limit, len(bytes))], Key: list[i].Key}
		}
		offset -= len(bytes)
	}
	return verbs.SGE{}
}

// Gather fills into from a message, starting at byte offset of it.
func Gather(into []byte, list []verbs.SGE, offset int) {
	for done := 0; done < len(into); {
		done += copy(into[done:], Piece(list, offset+done, len(into)-done).Bytes)
	}
}

// Scatter is the reverse of Gather, as far as the keys allow. The list must have room.
func (pd *PD) Scatter(list []verbs.SGE, offset int, from []byte) Denial {
	pd.Hold()
	defer pd.Release()
	for i := 0; len(from) > 0; i++ {
		if skipped := len(list[i].Bytes); offset >= skipped {
			offset -= skipped
			continue
		}
		into := list[i].Bytes[offset:]
		into = into[:min(len(into), len(from))]
		if _, denial := pd.CheckLocal(verbs.SGE{Bytes: into, Key: list[i].Key}, verbs.LocalWrite); denial != Allowed {
			return denial
		}
		from, offset = from[copy(into, from):], 0
	}
	return Allowed
}

// changeKey carries out a fast registration, a bind or an invalidation.
func (q *QP) changeKey(request *verbs.SendRequest) Denial {
	if request.Op == verbs.OpInvalidate {
		return q.invalidate(request.Remote.Key, false)
	}
	pd := q.PD
	pd.mu.Lock()
	defer pd.mu.Unlock()
	slot := pd.regions[indexOf(request.Remote.Key)]
	switch {
	case slot == nil:
		return InvalidKey
	case slot.kind == kindFast && request.Op == verbs.OpFastRegister:
		return slot.fastRegister(request)
	case slot.kind == kindWindow && request.Op == verbs.OpBind:
		return slot.bind(q, request)
	}
	return WrongKind
}

func (r *region) fastRegister(request *verbs.SendRequest) Denial {
	memory, at := request.Local[0].Bytes, request.Remote
	switch {
	case r.valid:
		return StillValid
	case len(memory) > r.maxSize:
		return OutOfBounds
	case at.Addr+uint64(len(memory)) < at.Addr:
		return AddressWraps
	case !provider.Consistent(request.Access):
		return NoRight
	}
	r.grant = grant{
		valid: true, key: at.Key, addr: at.Addr, memory: memory, access: request.Access &^ verbs.Bindable,
	}
	return Allowed
}

func (r *region) bind(q *QP, request *verbs.SendRequest) Denial {
	target, need := request.Local[0], verbs.Bindable
	if request.Access&(verbs.RemoteWrite|verbs.RemoteAtomic) != 0 {
		need |= verbs.LocalWrite
	}
	parent := r.pd.lookup(target.Key)
	if parent == nil {
		return InvalidKey
	}
	if r.valid {
		return StillValid
	}
	addr, denial := r.pd.CheckLocal(target, need)
	if denial != Allowed {
		return denial
	}
	parent.windows++
	r.grant = grant{
		valid: true, key: request.Remote.Key, addr: addr, memory: target.Bytes, access: request.Access,
		parent: parent, owner: q,
	}
	return Allowed
}

// InvalidateForPeer carries out the invalidation that a received Send asks for.
func (q *QP) InvalidateForPeer(key verbs.Key) Denial { return q.invalidate(key, true) }

func (q *QP) invalidate(key verbs.Key, forPeer bool) Denial {
	q.PD.mu.Lock()
	defer q.PD.mu.Unlock()
	r := q.PD.regions[indexOf(key)]
	switch {
	case r == nil, r.valid && r.key != key:
		return InvalidKey
	case r.kind == kindMR:
		return WrongKind
	case !r.valid:
		return Allowed
	case forPeer && r.owner != nil && r.owner != q:
		return ForeignKey
	case forPeer && r.access&(verbs.RemoteRead|verbs.RemoteWrite|verbs.RemoteAtomic) == 0:
		return NoRight
	}
	r.revoke()
	return Allowed
}
