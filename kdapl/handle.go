package kdapl

import "sync/atomic"

// kind is a kind of object. They are in the order in which an abrupt close frees them.
type kind uint8

const (
	kindCR kind = iota
	kindRMR
	kindRSP
	kindEP
	kindSRQ
	kindLMR
	kindPSP
	kindPZ
	kindEVD
	kindIA
)

func (k kind) String() string {
	return [...]string{"CR", "RMR", "RSP", "EP", "SRQ", "LMR", "PSP", "PZ", "EVD", "IA"}[k]
}

// errStale is for a nil or a freed object.
func (k kind) errStale() error {
	code := [...]Code{badCR, badRMR, badRSP, badEP, badSRQ, badLMR, badPSP, badPZ, ErrInvalidHandle, badIA}[k]
	return code.because("the %v is nil, freed or of another IA", k)
}

// A handle is what every object has.
//
// An IA's lock guards the links between its objects. It comes before an EP's lock, that before an
// EVD's, and that before those of SRQs, RMRs and the async EVD. Neither an IA's nor an EP's is held
// over a call that may wait for a peer: see [IA.unlocked].
type handle struct {
	ia *IA
	// freed changes under the IA's lock. Posts read it without.
	freed atomic.Bool
	// users counts the objects that keep this one from being freed.
	users int
}

type object interface {
	// identify works on a nil object, and then gives a nil handle.
	identify() (*handle, kind)
	// release frees an object that nothing uses. The IA is locked, but may be unlocked for a while
	// once the object has been disowned.
	release() error
}

// lock locks the IA of a live object.
func lock(o object) (*IA, error) {
	h, kind := o.identify()
	if h != nil && h.ia != nil {
		h.ia.mu.Lock()
		if !h.freed.Load() && !h.ia.closing {
			return h.ia, nil
		}
		h.ia.mu.Unlock()
	}
	return nil, kind.errStale()
}

// unlocked runs wait with the IA's lock released, for a call that a peer can make slow. Whatever wait
// touches must be out of other calls' reach, or have a lock of its own. [IA.Close] waits for it.
func (ia *IA) unlocked(wait func()) {
	ia.waits++
	ia.mu.Unlock()
	defer func() {
		ia.mu.Lock()
		ia.waits--
		ia.waitEnded.Broadcast()
	}()
	wait()
}

// checkLive is for the calls that do without the IA's lock.
func checkLive(o object) error {
	if h, kind := o.identify(); h == nil || h.ia == nil || h.freed.Load() {
		return kind.errStale()
	}
	return nil
}

func (ia *IA) owns(o object) bool {
	h, _ := o.identify()
	return h != nil && h.ia == ia && !h.freed.Load()
}

func (ia *IA) adopt(o object) {
	h, kind := o.identify()
	h.ia = ia
	ia.objects[kind][o] = struct{}{}
	ia.counts[kind].Store(int32(len(ia.objects[kind])))
}

func (ia *IA) disown(o object) {
	h, kind := o.identify()
	h.freed.Store(true)
	delete(ia.objects[kind], o)
	ia.counts[kind].Store(int32(len(ia.objects[kind])))
}

// countUse adds change to the users of each object that is not nil.
func countUse(change int, used ...object) {
	for _, o := range used {
		if h, _ := o.identify(); h != nil {
			h.users += change
		}
	}
}

// closed reports the failure of a device to free something. The object is gone all the same.
func (ia *IA) closed(k kind, err error) error {
	if err != nil {
		return ia.deviceError("free the "+k.String(), ErrInternal, err)
	}
	return nil
}

// free is the Free of an object that nothing can be using.
func free(o object) error {
	ia, err := lock(o)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	return o.release()
}

// query describes a live object, with its IA locked.
func query[Info any](o object, describe func() Info) (info Info, err error) {
	ia, err := lock(o)
	if err != nil {
		return info, err
	}
	defer ia.mu.Unlock()
	return describe(), nil
}
