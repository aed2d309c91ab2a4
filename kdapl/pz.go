package kdapl

import "github.com/krpingd/krpingd/verbs"

// A PZ (protection zone) keeps its memory to its own EPs.
type PZ struct {
	handle
	pd verbs.PD
}

func (pz *PZ) identify() (*handle, kind) {
	if pz == nil {
		return nil, kindPZ
	}
	return &pz.handle, kindPZ
}

// CreatePZ makes a protection zone.
func (ia *IA) CreatePZ() (*PZ, error) {
	if _, err := lock(ia); err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	pz := new(PZ)
	ia.trace.printf("kDAPL: dapl_pz_create(%v, %v)", at(ia), at(pz))
	pd, err := ia.device.CreatePD()
	if err != nil {
		return nil, ia.deviceError("create a PZ", noPZ, err)
	}
	pz.pd = pd
	ia.adopt(pz)
	return pz, nil
}

// PZInfo describes a protection zone.
type PZInfo struct {
	IA *IA
}

// Query describes the PZ.
func (pz *PZ) Query() (PZInfo, error) {
	if err := checkLive(pz); err != nil {
		return PZInfo{}, err
	}
	return PZInfo{IA: pz.ia}, nil
}

// Free frees the PZ, unless an EP, an LMR, an RMR or an SRQ is in it.
func (pz *PZ) Free() error {
	ia, err := lock(pz)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	if pz.users > 0 {
		pz.traceFree()
		return pzInUse.because("the PZ still has %d objects in it", pz.users)
	}
	return pz.release()
}

func (pz *PZ) traceFree() { pz.ia.trace.printf("kDAPL: dapl_pz_free(%v)", at(pz)) }

func (pz *PZ) release() error {
	pz.traceFree()
	pz.ia.disown(pz)
	return pz.ia.closed(kindPZ, pz.pd.Close())
}
