package kdapl

import (
	"cmp"
	"fmt"
	"net/netip"
	"sync"
)

// An EP (endpoint) is one end of a connection.
type EP struct {
	handle

	mu    sync.Mutex
	state EPState
	// config and pair change under the IA's lock too. pair is nil while there is no PZ.
	config        EPConfig
	pair          *queuePair
	conn          *connection
	local, remote netip.AddrPort
}

// EPConfig describes an EP. It needs a PZ and a ConnectEVD by the time it connects.
type EPConfig struct {
	PZ *PZ
	// Without an EVD, the completions of that queue give no events.
	RecvEVD, RequestEVD, ConnectEVD *EVD
	// SRQ, if set, takes the place of the EP's own receive queue. It needs a RecvEVD.
	SRQ *SRQ
	// Attr may be nil, for all the defaults.
	Attr *EPAttr
}

// EPAttr is the sizes of an EP. Zero means the default, or the adapter's limit if that is less.
type EPAttr struct {
	// How many DTOs each queue holds, until their events are on the EVD: 16.
	RecvDTOs, RequestDTOs int
	// Segments is the most in one DTO: 4.
	Segments int
	// How many RDMA Reads the peer, and this end, may have in flight: 4.
	ReadsIn, ReadsOut int
	// Inline is not DAT's. It is [verbs.QPConfig.MaxInline]: 0.
	Inline int
}

// EPInfo describes an EP. Its Attr has the defaults filled in.
type EPInfo struct {
	EPConfig
	State EPState
	// Local and Remote are set once it has connected.
	Local, Remote netip.AddrPort
	// RecvIdle and RequestIdle say that the queue holds no DTO.
	RecvIdle, RequestIdle bool
}

func (ep *EP) identify() (*handle, kind) {
	if ep == nil {
		return nil, kindEP
	}
	return &ep.handle, kindEP
}

func (c EPConfig) uses() []object {
	return []object{c.PZ, c.RecvEVD, c.RequestEVD, c.ConnectEVD, c.SRQ}
}

// CreateEP makes an endpoint.
func (ia *IA) CreateEP(config EPConfig) (*EP, error) {
	if _, err := lock(ia); err != nil {
		return nil, err
	}
	defer ia.mu.Unlock()
	return ia.createEP(config)
}

func (ia *IA) createEP(config EPConfig) (*EP, error) {
	ep := &EP{handle: handle{ia: ia}}
	ia.trace.printf("kDAPL: dapl_ep_create (%v, %v, %v, %v, %v, %v, %v)",
		at(ia), at(config.PZ), at(config.RecvEVD), at(config.RequestEVD), at(config.ConnectEVD), at(config.Attr), at(ep))
	config, err := ia.applyDefaults(config, badArgument(6))
	if err == nil {
		err = ep.rebuild(config)
	}
	if err != nil {
		return nil, err
	}
	ia.adopt(ep)
	return ep, nil
}

// applyDefaults checks a config, and gives it an Attr of its own with the defaults filled in.
func (ia *IA) applyDefaults(c EPConfig, badAttr Code) (EPConfig, error) {
	switch {
	case c.PZ != nil && !ia.owns(c.PZ):
		return c, kindPZ.errStale()
	case c.RecvEVD != nil && !ia.takes(c.RecvEVD, EVDDTO):
		return c, badRecvEVD.because("the receive EVD is freed, or lacks EVDDTO")
	case c.RequestEVD != nil && !ia.takes(c.RequestEVD, EVDDTO):
		return c, badRequestEVD.because("the request EVD is freed, or lacks EVDDTO")
	case c.ConnectEVD != nil && !ia.takes(c.ConnectEVD, EVDConnection):
		return c, badConnectEVD.because("the connection EVD is freed, or lacks EVDConnection")
	case c.SRQ != nil && c.RecvEVD == nil:
		return c, badRecvEVD.because("an EP with an SRQ needs a receive EVD, to tell which receives it has used")
	case c.SRQ != nil && (!ia.owns(c.SRQ) || c.SRQ.pz != c.PZ):
		return c, badSRQ.because("the SRQ is freed, or in another PZ")
	}
	asked, limits := cmp.Or(c.Attr, new(EPAttr)), ia.info.Limits
	c.Attr = &EPAttr{
		RecvDTOs: cmp.Or(asked.RecvDTOs, min(16, ia.maxDTOs())), RequestDTOs: cmp.Or(asked.RequestDTOs, min(16, ia.maxDTOs())),
		Segments: cmp.Or(asked.Segments, min(4, limits.SGEs)), Inline: asked.Inline,
		ReadsIn: cmp.Or(asked.ReadsIn, min(4, limits.Reads)), ReadsOut: cmp.Or(asked.ReadsOut, min(4, limits.Reads)),
	}
	if err := firstOutOfRange(
		bounded{"RecvDTOs", asked.RecvDTOs, 0, ia.maxDTOs()}, bounded{"RequestDTOs", asked.RequestDTOs, 0, ia.maxDTOs()},
		bounded{"Segments", asked.Segments, 0, limits.SGEs}, bounded{"Inline", asked.Inline, 0, limits.MessageSize},
		bounded{"ReadsIn", asked.ReadsIn, 0, limits.Reads}, bounded{"ReadsOut", asked.ReadsOut, 0, limits.Reads},
	); err != nil {
		return c, badAttr.because("%w on adapter %s", err, ia.adapter.Name)
	}
	return c, nil
}

func (ia *IA) takes(evd *EVD, stream EVDFlags) bool { return ia.owns(evd) && evd.flags&stream != 0 }

type bounded struct {
	name               string
	value, least, most int
}

func firstOutOfRange(values ...bounded) error {
	for _, v := range values {
		if v.value < v.least || v.value > v.most {
			return fmt.Errorf("%s is %d, and must be from %d to %d", v.name, v.value, v.least, v.most)
		}
	}
	return nil
}

// rebuild gives an EP that has no connection a new queue pair, since a QP can neither change nor
// connect twice. Receives that still wait move to it. After an error the EP is as it was.
func (ep *EP) rebuild(config EPConfig) error {
	fresh, err := ep.newPair(config)
	if err != nil {
		return err
	}
	countUse(+1, config.uses()...)
	old, oldConfig := ep.pair, ep.config
	if err := ep.replacePair(fresh, config); err != nil {
		_ = ep.ia.closePair(fresh, config) // it has done nothing
		return err
	}
	return ep.ia.closePair(old, oldConfig)
}

func (ep *EP) replacePair(fresh *queuePair, config EPConfig) error {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if ep.state == Disconnected {
		ep.state, ep.conn, ep.local, ep.remote = Unconnected, nil, netip.AddrPort{}, netip.AddrPort{}
	} else if err := ep.pair.handReceivesTo(fresh); err != nil {
		return err
	}
	ep.config, ep.pair = config, fresh
	return nil
}

// closePair closes a pair that no EP has any more, and only then lets go of what its config uses.
// Unless the pair is nil, it unlocks the IA meanwhile.
func (ia *IA) closePair(pair *queuePair, config EPConfig) (err error) {
	if pair != nil {
		ia.unlocked(func() { err = pair.close() })
	}
	countUse(-1, config.uses()...)
	return err
}

// Modify replaces the EP's config, in the states [Unconnected], [Reserved] and
// [TentativeConnectionPending]. Posted receives stay, so the new config must have room for them.
func (ep *EP) Modify(config EPConfig) error {
	ia, err := lock(ep)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	ia.trace.printf("kDAPL: dapl_ep_modify (%v, %v)", at(ep), at(&config))
	if err := ep.check("modify the EP", Unconnected, Reserved, TentativeConnectionPending); err != nil {
		return err
	}
	if config, err = ia.applyDefaults(config, badArgument(3)); err != nil {
		return err
	}
	return ep.rebuild(config)
}

// Reset makes a [Disconnected] EP [Unconnected], so that it can be used again.
func (ep *EP) Reset() error {
	ia, err := lock(ep)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	ia.trace.printf("kDAPL: dapl_ep_reset (%v)", at(ep))
	if err := ep.check("reset the EP", Unconnected, Disconnected); err != nil || ep.conn == nil {
		return err
	}
	conn := ep.conn
	ia.unlocked(func() { <-conn.done })
	switch {
	case !ia.owns(ep):
		return kindEP.errStale()
	case ep.conn != conn:
		return nil // another call has reset it meanwhile
	}
	return ep.rebuild(ep.config)
}

// Query describes the EP.
func (ep *EP) Query() (info EPInfo, err error) {
	if err := checkLive(ep); err != nil {
		return info, err
	}
	ep.ia.trace.printf("kDAPL: dapl_ep_query (%v, %v)", at(ep), at(&info))
	ep.mu.Lock()
	defer ep.mu.Unlock()
	info = EPInfo{EPConfig: ep.config, State: ep.state, Local: ep.local, Remote: ep.remote, RecvIdle: true, RequestIdle: true}
	info.Attr = new(*info.Attr)
	if ep.pair != nil {
		info.RecvIdle, info.RequestIdle = ep.pair.receives.idle(), ep.pair.requests.idle()
	}
	return info, nil
}

// Free disconnects abruptly and frees the EP, unless an RSP or a CR holds it.
func (ep *EP) Free() error {
	ia, err := lock(ep)
	if err != nil {
		return err
	}
	defer ia.mu.Unlock()
	if err := ep.check("free the EP",
		Unconnected, ActiveConnectionPending, CompletionPending, Connected, DisconnectPending, Disconnected); err != nil {
		ep.traceFree()
		return err
	}
	return ep.release()
}

func (ep *EP) traceFree() { ep.ia.trace.printf("kDAPL: dapl_ep_free (%v)", at(ep)) }

func (ep *EP) release() error {
	ep.traceFree()
	ep.ia.disown(ep)
	_ = ep.disconnect(Abrupt) // an EP that never connected refuses
	// The trace has the number that verbs gives to the state of the QP: reset, init or error.
	qpState := 0
	if conn := ep.conn; conn != nil {
		ep.ia.unlocked(func() { <-conn.done })
		qpState = 6
	} else if ep.pair != nil {
		qpState = 1
	}
	ep.mu.Lock()
	pair, state := ep.pair, ep.state
	ep.pair = nil
	ep.mu.Unlock()
	ep.ia.trace.printf("kDAPL: dapl_ep_free: state %d, ep %v qp_state %d qp %s", state, at(ep), qpState, at(pair).low())
	return ep.ia.closePair(pair, ep.config)
}
