package kdapl

import (
	"cmp"
	"slices"
	"sync"

	"github.com/krpingd/krpingd/verbs"
)

// An RMR (remote memory region) lends part of an LMR to the peer of one EP, under a context that
// the next bind revokes.
type RMR struct {
	handle
	pz *PZ

	mu sync.Mutex
	// bindings has the present one, and then those that have yet to complete.
	bindings []*binding
}

// A binding has a window of its own, because devices differ in which QP may invalidate an old one.
type binding struct {
	rmr *RMR
	RMRInfo
	// window is nil for an unbind.
	window verbs.KeySlot
	// evd gets its completion, and guards completed.
	evd       *EVD
	completed bool
}

// RMRInfo describes an RMR as its latest bind leaves it. Unless it is bound, only PZ is set.
type RMRInfo struct {
	PZ         *PZ
	Local      Segment
	Privileges Privileges
	Remote     RemoteSegment
}

func (rmr *RMR) identify() (*handle, kind) {
	if rmr == nil {
		return nil, kindRMR
	}
	return &rmr.handle, kindRMR
}

// CreateRMR makes an RMR that is not bound. It needs a device with memory windows.
func (pz *PZ) CreateRMR() (*RMR, error) {
	ia, err := lock(pz)
	if err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	rmr := &RMR{pz: pz}
	ia.trace.printf("kDAPL: dapl_rmr_create(%v, %v)", at(pz), at(rmr))
	if err := ia.info.Require(verbs.MemoryWindows); err != nil {
		return nil, ia.deviceError("create an RMR", noRegion, err)
	}
	pz.users++
	ia.adopt(rmr)
	return rmr, nil
}

// Bind posts a bind on a connected EP, and returns how its peer can name the memory. A local Length
// of 0 unbinds. A Send that is posted after the bind may carry the result. The earlier binding ends
// at once or, if its own bind is still queued, when the request EVD takes in this one's completion.
func (rmr *RMR) Bind(ep *EP, local Segment, privileges Privileges, cookie uint64, flags CompletionFlags) (RemoteSegment, error) {
	ia, err := lock(rmr)
	if err != nil {
		return RemoteSegment{}, err
	}
	defer ia.mu.Unlock()
	if !ia.owns(ep) {
		return RemoteSegment{}, kindEP.errStale()
	}
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if err := cmp.Or(ep.require("bind an RMR", Connected), rmr.checkBind(ep, local, privileges, flags)); err != nil {
		return RemoteSegment{}, err
	}

	b, request := &binding{rmr: rmr, evd: ep.pair.requests.evd, RMRInfo: RMRInfo{PZ: rmr.pz}}, marker()
	if local.Length > 0 {
		if b.window, err = rmr.pz.pd.CreateWindow(); err != nil {
			return RemoteSegment{}, ia.deviceError("create a memory window", noRegion, err)
		}
		local.LMR.windows.Add(1)
		remote := verbs.Remote{Addr: local.LMR.remote.Add(local.Offset).Addr, Key: b.window.Key().Next()}
		b.Local, b.Privileges = local, privileges
		b.Remote = RemoteSegment{Context: uint32(remote.Key), Address: remote.Addr, Length: local.Length}
		request = verbs.SendRequest{Op: verbs.OpBind, Access: privileges.access(), Local: []verbs.SGE{local.sge()}, Remote: remote}
	}
	rmr.mu.Lock()
	rmr.bindings = append(rmr.bindings, b)
	rmr.mu.Unlock()
	// A bind is always signalled, since its completion ends the binding before it.
	request.Flags = (flags &^ Suppress).sendFlags()
	if err := ep.pair.postRequest(request, record{cookie: cookie, binding: b, suppressed: flags&Suppress != 0}); err != nil {
		b.resolve(false)
		return RemoteSegment{}, err
	}
	rmr.revokeBefore(b)
	return b.Remote, nil
}

// revokeBefore ends the earlier bindings that have completed. Closing the window of one that has not
// would make it fail.
func (rmr *RMR) revokeBefore(latest *binding) {
	rmr.mu.Lock()
	earlier := slices.Clone(rmr.bindings[:max(slices.Index(rmr.bindings, latest), 0)])
	rmr.mu.Unlock()
	for _, b := range earlier {
		b.evd.mu.Lock()
		b.evd.collect()
		completed := b.completed
		b.evd.mu.Unlock()
		if completed {
			b.resolve(false)
		}
	}
}

func (rmr *RMR) checkBind(ep *EP, local Segment, privileges Privileges, flags CompletionFlags) error {
	var needed Privileges
	if privileges&RemoteRead != 0 {
		needed |= LocalRead
	}
	if privileges&RemoteWrite != 0 {
		needed |= LocalWrite
	}
	switch evd := ep.config.RequestEVD; {
	case ep.config.PZ != rmr.pz:
		return badArgument(4).because("the EP and the RMR are in different PZs")
	case evd != nil && evd.flags&EVDRMRBind == 0 && flags&Suppress == 0:
		return badRequestEVD.because("the EP's request EVD lacks EVDRMRBind")
	case flags&^allCompletionFlags != 0:
		return badArgument(6).because("%#x is not a set of completion flags", flags)
	case local.Length == 0:
		return nil
	case !rmr.ia.owns(local.LMR):
		return kindLMR.errStale()
	case local.LMR.pz != rmr.pz:
		return badArgument(2).because("the LMR and the RMR are in different PZs")
	case !local.inBounds():
		return badArgument(2).because("%d bytes at offset %d are outside the LMR", local.Length, local.Offset)
	case privileges&^AllPrivileges != 0:
		return badArgument(3).because("%#x is not a set of privileges", privileges)
	case local.LMR.privileges&needed != needed:
		return ErrPrivilegesViolation.because("the LMR lacks the local privilege that goes with the remote one")
	}
	return nil
}

// resolve makes a binding the present one, which ends those before it, or else ends it.
func (b *binding) resolve(valid bool) {
	rmr := b.rmr
	rmr.mu.Lock()
	defer rmr.mu.Unlock()
	if i := slices.Index(rmr.bindings, b); i >= 0 && valid {
		_ = rmr.revoke(0, i) // a window that the device will not free shows when its LMR is freed
	} else if i >= 0 {
		_ = rmr.revoke(i, i+1)
	}
}

func (rmr *RMR) revoke(from, to int) (err error) {
	for _, b := range rmr.bindings[from:to] {
		if b.window != nil {
			err = cmp.Or(err, b.window.Close())
			b.Local.LMR.windows.Add(-1)
		}
	}
	rmr.bindings = slices.Delete(rmr.bindings, from, to)
	return err
}

// Query describes the RMR.
func (rmr *RMR) Query() (RMRInfo, error) {
	if err := checkLive(rmr); err != nil {
		return RMRInfo{}, err
	}
	rmr.mu.Lock()
	defer rmr.mu.Unlock()
	if len(rmr.bindings) == 0 {
		return RMRInfo{PZ: rmr.pz}, nil
	}
	return rmr.bindings[len(rmr.bindings)-1].RMRInfo, nil
}

// Free frees the RMR, and ends the peer's access at once.
func (rmr *RMR) Free() error { return free(rmr) }

func (rmr *RMR) release() error {
	rmr.ia.trace.printf("kDAPL: dapl_rmr_free (%v)", at(rmr))
	rmr.ia.disown(rmr)
	rmr.pz.users--
	rmr.mu.Lock()
	defer rmr.mu.Unlock()
	return rmr.ia.closed(kindRMR, rmr.revoke(0, len(rmr.bindings)))
}
