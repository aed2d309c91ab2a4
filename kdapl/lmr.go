package kdapl

import (
	"cmp"
	"sync/atomic"

	"github.com/krpingd/krpingd/verbs"
)

// Privileges are rights to memory.
type Privileges uint8

// The rights to memory.
const (
	LocalRead     Privileges = 0x01
	RemoteRead    Privileges = 0x02
	LocalWrite    Privileges = 0x10
	RemoteWrite   Privileges = 0x20
	AllPrivileges            = LocalRead | RemoteRead | LocalWrite | RemoteWrite

	// RelaxedOrdering is not DAT's, and is no right. It is [verbs.RelaxedOrdering], for memory in which no byte is watched.
	RelaxedOrdering Privileges = 0x80
)

func (p Privileges) access() (access verbs.Access) {
	if p&RemoteRead != 0 {
		access |= verbs.RemoteRead
	}
	if p&LocalWrite != 0 {
		access |= verbs.LocalWrite
	}
	if p&RelaxedOrdering != 0 {
		access |= verbs.RelaxedOrdering
	}
	if p&RemoteWrite != 0 {
		access |= verbs.RemoteWrite | verbs.LocalWrite // which devices insist on
	}
	return access
}

func (ia *IA) readSink() Privileges {
	if ia.info.ReadSinkAccess&verbs.RemoteWrite != 0 {
		return LocalWrite | RemoteWrite
	}
	return LocalWrite
}

// An LMR (local memory region) is registered memory.
type LMR struct {
	handle
	pz         *PZ
	privileges Privileges
	memory     *memory
	mr         verbs.MR
	key        verbs.Key
	remote     verbs.Remote
	// windows counts the bindings of RMRs, which end without the IA's lock.
	windows atomic.Int32
}

// memory lasts until the last LMR over it is freed.
type memory struct {
	buffer verbs.Buffer
	bytes  []byte
	lmrs   int
}

func (lmr *LMR) identify() (*handle, kind) {
	if lmr == nil {
		return nil, kindLMR
	}
	return &lmr.handle, kindLMR
}

// CreateLMR allocates size zeroed bytes that the adapter can use, and registers them.
func (pz *PZ) CreateLMR(size int, privileges Privileges) (*LMR, error) {
	ia, err := lock(pz)
	if err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	if size < 1 {
		return nil, ErrLength.because("an LMR cannot have %d bytes", size)
	}
	buffer, err := ia.device.Alloc(size)
	if err != nil {
		return nil, ia.deviceError("allocate memory", noMemory, err)
	}
	lmr, err := pz.register(&memory{buffer: buffer, bytes: buffer.Bytes()}, privileges)
	if err != nil {
		_ = buffer.Close() // it was never used
	}
	return lmr, err
}

// ShareLMR registers the memory of another LMR of the same IA, which may then be freed.
func (pz *PZ) ShareLMR(other *LMR, privileges Privileges) (*LMR, error) {
	ia, err := lock(pz)
	if err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	if !ia.owns(other) {
		return nil, kindLMR.errStale()
	}
	return pz.register(other.memory, privileges)
}

func (pz *PZ) register(m *memory, privileges Privileges) (*LMR, error) {
	if privileges&^(AllPrivileges|RelaxedOrdering) != 0 {
		return nil, badArgument(6).because("%#x is not a set of privileges", privileges)
	}
	ia, access := pz.ia, privileges.access()
	if ia.info.Features.Has(verbs.MemoryWindows) {
		access |= verbs.Bindable
	}
	mr, err := pz.pd.Register(m.bytes, access)
	if err != nil {
		return nil, ia.deviceError("register memory (dat_lmr_kcreate)", noRegion, err)
	}
	lmr := &LMR{pz: pz, privileges: privileges, memory: m, mr: mr, key: mr.LocalKey(), remote: mr.Remote()}
	m.lmrs++
	pz.users++
	ia.adopt(lmr)
	return lmr, nil
}

// Bytes returns the memory, which must not be touched once the LMR is freed. It is then nil.
func (lmr *LMR) Bytes() []byte {
	if checkLive(lmr) != nil {
		return nil
	}
	return lmr.memory.bytes
}

// A Segment is part of an LMR: DAT's local triplet.
type Segment struct {
	LMR            *LMR
	Offset, Length int
}

func (s Segment) inBounds() bool {
	return s.Offset >= 0 && s.Length >= 0 && s.Length <= len(s.LMR.memory.bytes)-s.Offset
}

func (s Segment) sge() verbs.SGE {
	return verbs.SGE{Bytes: s.LMR.memory.bytes[s.Offset:][:s.Length], Key: s.LMR.key}
}

// A RemoteSegment is memory as a peer names it: DAT's remote triplet.
type RemoteSegment struct {
	Context uint32
	Address uint64
	Length  int
}

// LMRInfo describes an LMR.
type LMRInfo struct {
	PZ         *PZ
	Privileges Privileges
	// Remote is the whole region, for a peer to use as far as the privileges allow.
	Remote RemoteSegment
}

// Query describes the LMR.
func (lmr *LMR) Query() (LMRInfo, error) {
	if err := checkLive(lmr); err != nil {
		return LMRInfo{}, err
	}
	remote := RemoteSegment{Context: uint32(lmr.remote.Key), Address: lmr.remote.Addr, Length: len(lmr.memory.bytes)}
	return LMRInfo{PZ: lmr.pz, Privileges: lmr.privileges, Remote: remote}, nil
}

// Free frees the LMR, unless an RMR is bound to it. A DTO that still names it fails.
func (lmr *LMR) Free() error {
	ia, err := lock(lmr)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	if lmr.windows.Load() > 0 {
		return ErrInvalidState.because("an RMR is still bound to the LMR")
	}
	return lmr.release()
}

func (lmr *LMR) release() error {
	lmr.ia.disown(lmr)
	lmr.pz.users--
	err := lmr.mr.Close()
	lmr.memory.lmrs--
	if lmr.memory.lmrs == 0 {
		err = cmp.Or(err, lmr.memory.buffer.Close())
	}
	return lmr.ia.closed(kindLMR, err)
}
