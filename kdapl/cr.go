package kdapl

import (
	"context"
	"net/netip"
	"slices"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// rejectHeader starts every rejection of OpenFabrics DAPL: its DAT and provider versions.
const rejectHeader = "\x02\x00\x02\x00"

// A CR (connection request) waits to be accepted, rejected or handed off, which uses it up.
type CR struct {
	handle
	request   verbs.Request
	qualifier Qualifier
	ep        *EP
}

// CRInfo describes a request.
type CRInfo struct {
	// Qualifier is that of the service point.
	Qualifier     Qualifier
	Local, Remote netip.AddrPort
	// PrivateData is the peer's. It may be padded with zeros.
	PrivateData []byte
	// EP is that of an RSP or of a [PSPProvider] PSP, and otherwise nil.
	EP *EP
}

func (cr *CR) identify() (*handle, kind) {
	if cr == nil {
		return nil, kindCR
	}
	return &cr.handle, kindCR
}

func (cr *CR) announce(evd *EVD) bool { return evd.post(Event{Number: ConnectionRequest, CR: cr}) }

// Query describes the request.
func (cr *CR) Query() (CRInfo, error) {
	return query(cr, func() CRInfo {
		conn := cr.request.Info()
		return CRInfo{Qualifier: cr.qualifier, Local: conn.Local, Remote: conn.Remote, PrivateData: slices.Clone(conn.PrivateData), EP: cr.ep}
	})
}

// Accept starts to connect an [Unconnected] EP to the peer, with events as for [EP.Connect]. ep
// must be nil if the request has an EP of its own. After an error the request is still to be answered.
func (cr *CR) Accept(ep *EP, privateData []byte) error {
	ia, err := lock(cr)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	ia.trace.printf("kDAPL: dapl_cr_accept (%v, %v, %d)", at(cr), at(ep), len(privateData))
	switch most := ia.info.Limits.AcceptData; {
	case (ep == nil) == (cr.ep == nil):
		return badEP.because("the EP must come from either the request or the caller")
	case ep != nil && !ia.owns(ep):
		return kindEP.errStale()
	case len(privateData) > most:
		return badArgument(3).because("an acceptance takes %d bytes of private data, not %d", most, len(privateData))
	case ep == nil:
		ep = cr.ep
	case ep.check("accept", Unconnected) != nil:
		return ErrInvalidState.because("only an EP in state %v can accept", Unconnected)
	}
	if err := ep.checkConfigured(); err != nil {
		return err
	}
	ia.disown(cr)
	request := cr.request
	ep.start(CompletionPending, privateData, func(ctx context.Context, qp verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, Event) {
		var info verbs.ConnInfo
		err := errno.Catch(func() (err error) {
			info, err = request.Accept(ctx, qp, params)
			return err
		})
		if err != nil {
			_ = request.Reject([]byte(rejectHeader)) // in case the EP was disconnected first
			return info, Event{Number: ConnectionAcceptError, Err: err}
		}
		return info, Event{Number: ConnectionEstablished}
	})
	return nil
}

// Reject turns the peer away, which gets [ConnectionPeerRejected] with privateData. The EP of an RSP
// becomes [Unconnected], and that of a PSP is freed.
func (cr *CR) Reject(privateData []byte) error {
	ia, err := lock(cr)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	if most := ia.info.Limits.RejectData - len(rejectHeader); len(privateData) > most {
		return badArgument(2).because("a rejection takes %d bytes of private data, not %d", most, len(privateData))
	}
	return cr.reject(privateData)
}

func (cr *CR) release() error { return cr.reject(nil) }

func (cr *CR) reject(privateData []byte) error {
	cr.ia.trace.printf("kDAPL: dapl_cr_reject (%v)", at(cr))
	// Usage takes no lock, so the CR must be gone by the time that the peer hears.
	err := cr.retire()
	cr.ia.unlocked(func() {
		_ = cr.request.Reject(append([]byte(rejectHeader), privateData...)) // a peer that has left needs none
	})
	return err
}

// retire uses the CR up, and lets go of its EP.
func (cr *CR) retire() error {
	cr.ia.disown(cr)
	if cr.ep == nil {
		return nil
	}
	provided := cr.ep.check("", TentativeConnectionPending) == nil
	cr.ep.setState(Unconnected)
	if provided {
		return cr.ep.release()
	}
	return nil
}

// Handoff passes the request to another service point of the IA, where it arrives as a new CR.
func (cr *CR) Handoff(to Qualifier) error {
	ia, err := lock(cr)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	ia.trace.printf("kDAPL: dapl_cr_handoff (%v, %X)", at(cr), to)
	sp := ia.servicePointAt(to)
	if sp == nil {
		return badArgument(2).because("the IA has no service point at qualifier %d", to)
	}
	err = cr.retire()
	sp.deliver(cr.request)
	return err
}
