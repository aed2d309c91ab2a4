package kdapl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// A PSP (public service point) takes any number of connection requests.
type PSP struct{ servicePoint }

// An RSP (reserved service point) takes one request, for one EP, and rejects the rest.
type RSP struct{ servicePoint }

// A servicePoint listens on each address of its adapter, with a goroutine for each.
type servicePoint struct {
	handle
	info      SPInfo
	reserved  bool
	listeners []verbs.Listener
}

// PSPFlag says who makes the EP for a request.
type PSPFlag uint8

const (
	// PSPConsumer has the program give one to [CR.Accept].
	PSPConsumer PSPFlag = iota
	// PSPProvider sends one with each CR. The program gives it a PZ and EVDs through [EP.Modify].
	PSPProvider
)

// SPInfo describes a service point.
type SPInfo struct {
	Qualifier Qualifier
	EVD       *EVD
	// Flag is a PSP's.
	Flag PSPFlag
	// EP is an RSP's, until its request comes.
	EP *EP
}

func (psp *PSP) identify() (*handle, kind) {
	if psp == nil {
		return nil, kindPSP
	}
	return &psp.handle, kindPSP
}

func (rsp *RSP) identify() (*handle, kind) {
	if rsp == nil {
		return nil, kindRSP
	}
	return &rsp.handle, kindRSP
}

// CreatePSP listens at a qualifier, and sends a [ConnectionRequest] to evd for each request. For
// the qualifier 0 it picks a free one.
func (ia *IA) CreatePSP(qualifier Qualifier, evd *EVD, flag PSPFlag) (*PSP, error) {
	if _, err := lock(ia); err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	psp := &PSP{servicePoint{info: SPInfo{Qualifier: qualifier, EVD: evd, Flag: flag}}}
	ia.trace.printf("kDAPL: dapl_psp_create(%v, %X, %v, %X, %v)", at(ia), qualifier, at(evd), flag, at(psp))
	if flag > PSPProvider {
		return nil, badArgument(4).because("the flag %d is neither PSPConsumer nor PSPProvider", flag)
	}
	if err := psp.open(ia, psp); err != nil {
		return nil, err
	}
	return psp, nil
}

// CreateRSP is [IA.CreatePSP] for one request. It makes an [Unconnected] EP [Reserved].
func (ia *IA) CreateRSP(qualifier Qualifier, ep *EP, evd *EVD) (*RSP, error) {
	if _, err := lock(ia); err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	rsp := &RSP{servicePoint{info: SPInfo{Qualifier: qualifier, EVD: evd, EP: ep}, reserved: true}}
	ia.trace.printf("kDAPL: dapl_rsp_create(%v, %X, %v, %v, %v)", at(ia), qualifier, at(ep), at(evd), at(rsp))
	if !ia.owns(ep) {
		return nil, kindEP.errStale()
	}
	if err := ep.check("reserve the EP", Unconnected); err != nil {
		return nil, err
	}
	if err := rsp.open(ia, rsp); err != nil {
		return nil, err
	}
	ep.setState(Reserved)
	return rsp, nil
}

func (sp *servicePoint) open(ia *IA, self object) error {
	if !ia.takes(sp.info.EVD, EVDCR) {
		return badCREVD.because("the EVD of a service point is nil, freed, or lacks EVDCR")
	}
	if len(ia.adapter.Addrs) == 0 {
		return addressUnsupported.because("adapter %s has no address to listen on", ia.adapter.Name)
	}
	err := sp.listen(ia)
	// A port that was picked for one address may be taken on the next.
	for tries := 0; sp.info.Qualifier == 0 && errors.Is(err, unix.EADDRINUSE) && tries < 16; tries++ {
		err = sp.listen(ia)
	}
	if err != nil {
		return ia.deviceError(fmt.Sprintf("create a service point at qualifier %d", sp.info.Qualifier), ErrInsufficientResources, err)
	}
	sp.info.Qualifier = cmp.Or(sp.info.Qualifier, Qualifier(sp.listeners[0].Addr().Port()))
	sp.info.EVD.users++
	ia.adopt(self)
	for _, listener := range sp.listeners {
		ia.listening.Go(func() { sp.serve(listener) })
	}
	return nil
}

// listen does without a further address that the machine cannot use, such as IPv6 where that is off.
func (sp *servicePoint) listen(ia *IA) error {
	port := sp.info.Qualifier.port()
	for i, addr := range ia.adapter.Addrs {
		listener, err := ia.device.Listen(netip.AddrPortFrom(addr, port))
		if err == nil {
			sp.listeners, port = append(sp.listeners, listener), listener.Addr().Port()
		} else if i == 0 || !errors.Is(err, unix.EAFNOSUPPORT) && !errors.Is(err, unix.EADDRNOTAVAIL) {
			_ = sp.closeListeners() // they have done nothing
			return err
		}
	}
	return nil
}

func (sp *servicePoint) closeListeners() (err error) {
	for _, listener := range sp.listeners {
		err = cmp.Or(err, listener.Close())
	}
	sp.listeners = nil
	return err
}

// serve delivers a listener's requests until it is closed. Any other end is news for the async EVD.
func (sp *servicePoint) serve(listener verbs.Listener) {
	ia := sp.ia
	err := errno.Catch(func() error {
		for {
			if err := sp.deliverNext(listener); err != nil {
				return err
			}
		}
	})
	ia.mu.Lock()
	defer ia.mu.Unlock()
	if !sp.freed.Load() {
		ia.async.post(Event{Number: IACatastrophic, Err: ia.deviceError("go on listening", ErrInternal, err)})
	}
}

func (sp *servicePoint) deliverNext(listener verbs.Listener) error {
	request, err := listener.Next(context.Background())
	if err != nil {
		return err
	}
	sp.ia.mu.Lock()
	defer sp.ia.mu.Unlock()
	sp.deliver(request)
	return nil
}

// deliver hands a request to the program, or rejects it.
func (sp *servicePoint) deliver(request verbs.Request) {
	cr := &CR{request: request, qualifier: sp.info.Qualifier}
	sp.ia.adopt(cr)
	switch {
	case sp.freed.Load() || sp.ia.closing || sp.reserved && sp.info.EP == nil:
	case sp.reserved:
		cr.ep = sp.info.EP
		cr.ep.setState(PassiveConnectionPending)
		if cr.announce(sp.info.EVD) {
			sp.info.EP = nil
			return
		}
		cr.ep = nil
		sp.info.EP.setState(Reserved)
	case sp.info.Flag == PSPProvider:
		cr.ep, _ = sp.ia.createEP(EPConfig{}) // which has nothing to refuse
		cr.ep.setState(TentativeConnectionPending)
		fallthrough
	default:
		if cr.announce(sp.info.EVD) {
			return
		}
	}
	_ = cr.release() // nobody is there to tell
}

// Query describes the PSP.
func (psp *PSP) Query() (SPInfo, error) {
	return query(psp, func() SPInfo { return psp.info })
}

// Query describes the RSP.
func (rsp *RSP) Query() (SPInfo, error) {
	return query(rsp, func() SPInfo { return rsp.info })
}

// Free frees the PSP and its port. Its connections stay up, and its CRs can still be answered.
func (psp *PSP) Free() error { return free(psp) }

// Free is as [PSP.Free]. An EP that is still [Reserved] becomes [Unconnected].
func (rsp *RSP) Free() error { return free(rsp) }

func (psp *PSP) release() error {
	psp.ia.trace.printf("kDAPL: dapl_psp_free (%v)", at(psp))
	return psp.close(psp)
}

func (rsp *RSP) release() error {
	rsp.ia.trace.printf("kDAPL: dapl_rsp_free (%v)", at(rsp))
	if rsp.info.EP != nil {
		rsp.info.EP.setState(Unconnected)
	}
	return rsp.close(rsp)
}

func (sp *servicePoint) close(self object) (err error) {
	_, kind := self.identify()
	sp.ia.disown(self)
	sp.info.EVD.users--
	sp.ia.unlocked(func() { err = sp.closeListeners() })
	return sp.ia.closed(kind, err)
}

// servicePointAt returns nil if the IA has none there.
func (ia *IA) servicePointAt(qualifier Qualifier) *servicePoint {
	for _, kind := range [...]kind{kindPSP, kindRSP} {
		for o := range ia.objects[kind] {
			if sp, ok := o.(interface{ point() *servicePoint }); ok && sp.point().info.Qualifier == qualifier {
				return sp.point()
			}
		}
	}
	return nil
}

func (sp *servicePoint) point() *servicePoint { return sp }
