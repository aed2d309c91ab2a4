package soft

import (
	"crypto/rand"
	"encoding/binary"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

const (
	// localDMAKey has index 0, which no region gets, so a peer can do nothing with it.
	localDMAKey verbs.Key = 0xff
	// maxRegions keeps the index space sparse, so that a key is hard to guess.
	maxRegions = 1 << 18
)

// A PD is a protection domain and its table of keys.
type PD struct {
	seal.Provider
	device *Device
	usage  provider.Usage

	// mu is held for reading while a transport copies to or from a region. So once an
	// invalidation or a Close has returned, no peer is still touching the memory.
	mu      sync.RWMutex
	regions map[uint32]*region
	// newest has the last region of each remainder of the index, which most often saves a look in the map.
	newest [32]*region
	// revocations counts the keys that have ended, so that a QP can trust its last check of one.
	revocations atomic.Uint64
}

type regionKind uint8

const (
	kindMR regionKind = iota
	kindFast
	kindWindow
)

// A region is an MR or a key slot. What it grants is guarded by its PD's lock.
type region struct {
	seal.Provider
	pd       *PD
	kind     regionKind
	firstKey verbs.Key
	maxSize  int // of a fast-registration slot
	windows  int // bound to an MR
	grant
}

type grant struct {
	valid  bool
	key    verbs.Key
	addr   uint64
	memory []byte
	access verbs.Access
	parent *region // the MR under a window
	owner  *QP     // the QP that bound a window
}

func indexOf(key verbs.Key) uint32 { return uint32(key >> 8) }

func (pd *PD) newestFor(key verbs.Key) **region {
	return &pd.newest[indexOf(key)%uint32(len(pd.newest))]
}

// Unpredictable returns a number that a peer cannot guess.
func Unpredictable() uint64 {
	var b [8]byte
	rand.Read(b[:])
	return binary.LittleEndian.Uint64(b[:])
}

// CreatePD implements [verbs.Device].
func (d *Device) CreatePD() (verbs.PD, error) {
	return &PD{device: d, regions: make(map[uint32]*region)}, nil
}

// Register implements [verbs.PD].
func (pd *PD) Register(memory []byte, access verbs.Access) (verbs.MR, error) {
	if err := provider.CheckRegion(memory, access); err != nil {
		return nil, err
	}
	// The address is made up, so that a peer learns nothing about this process's layout.
	const pageAligned = 1<<46 - 1<<12
	mr := &region{kind: kindMR, grant: grant{
		valid: true, addr: Unpredictable() & pageAligned, memory: memory, access: access,
	}}
	if err := pd.add(mr); err != nil {
		return nil, err
	}
	return mr, nil
}

// CreateFastMR implements [verbs.PD].
func (pd *PD) CreateFastMR(maxSize int) (verbs.KeySlot, error) {
	if err := provider.CheckRange("fast-registration size", maxSize, 1, maxMessageSize); err != nil {
		return nil, err
	}
	return pd.addSlot(&region{kind: kindFast, maxSize: maxSize})
}

// CreateWindow implements [verbs.PD].
func (pd *PD) CreateWindow() (verbs.KeySlot, error) {
	return pd.addSlot(&region{kind: kindWindow})
}

func (pd *PD) addSlot(slot *region) (verbs.KeySlot, error) {
	if err := pd.add(slot); err != nil {
		return nil, err
	}
	return slot, nil
}

func (pd *PD) add(r *region) error {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if len(pd.regions) >= maxRegions {
		return errno.Errorf(unix.ENOMEM, "the PD already has its limit of %d keys", maxRegions)
	}
	if err := pd.usage.Acquire("PD"); err != nil {
		return err
	}
	for indexOf(r.key) == 0 || pd.regions[indexOf(r.key)] != nil {
		r.key = verbs.Key(Unpredictable())
	}
	if r.kind != kindMR {
		r.key &^= 0xff // as on Linux, the first registration gets tag 1
	}
	r.pd, r.firstKey = pd, r.key
	pd.regions[indexOf(r.key)], *pd.newestFor(r.key) = r, r
	return nil
}

// LocalDMAKey implements [verbs.PD].
func (*PD) LocalDMAKey() (verbs.Key, error) { return localDMAKey, nil }

// Close implements [verbs.PD].
func (pd *PD) Close() error { return pd.usage.Close("PD") }

func (r *region) Key() verbs.Key      { return r.firstKey }
func (r *region) LocalKey() verbs.Key { return r.firstKey }

func (r *region) Remote() verbs.Remote {
	r.pd.mu.RLock()
	defer r.pd.mu.RUnlock()
	return verbs.Remote{Addr: r.addr, Key: r.firstKey}
}

func (r *region) Close() error {
	pd := r.pd
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if pd.regions[indexOf(r.firstKey)] != r {
		return provider.ErrClosed("region")
	}
	if r.windows > 0 {
		return errno.New(unix.EBUSY, "a window is still bound to the region")
	}
	r.revoke()
	delete(pd.regions, indexOf(r.firstKey))
	pd.usage.Release()
	return nil
}

func (r *region) revoke() {
	if r.parent != nil {
		r.parent.windows--
	}
	r.grant = grant{}
	r.pd.revocations.Add(1)
}

// RegisterGPU implements [verbs.PD].
func (*PD) RegisterGPU(verbs.GPUBuffer, []byte, verbs.Access, verbs.GPUMapping) (verbs.MR, error) {
	return nil, errno.New(unix.EOPNOTSUPP, "iwarp0 and roce0 are software, and cannot reach the memory of a GPU")
}

// TakesDMABuf implements [verbs.PD].
func (*PD) TakesDMABuf() bool { return false }
