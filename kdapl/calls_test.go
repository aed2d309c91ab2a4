package kdapl

import "slices"

// calls has several names for the steps towards a connection, or few runs would get that far.
func (m *model) calls() map[string]func() {
	calls := map[string]func(){
		"createPZ": m.createPZ, "freePZ": m.freePZ, "createEVD": m.createEVD, "freeEVD": m.freeEVD,
		"createEP": m.createEP, "modify": m.modify, "reset": m.reset, "freeEP": m.freeEP,
		"createLMR": m.createLMR, "bind": m.bind, "freeLMR": m.freeLMR,
		"createPSP": m.createPSP, "createRSP": m.createRSP, "freeSP": m.freeSP, "reject": m.reject, "postRecv": m.postRecv,
		"closeGracefully": func() { m.gives(m.ia.Close(Graceful), rule{true, 0x8007004f}) },
	}
	for _, suffix := range []string{"", "2"} {
		calls["connect"+suffix], calls["accept"+suffix], calls["openGate"+suffix] = m.connect, m.accept, m.openGate
		calls["postSend"+suffix], calls["disconnect"+suffix] = m.postSend, m.disconnect
	}
	return calls
}

func (m *model) createPZ() { m.pzs = append(m.pzs, &modelPZ{real: must(m.ia.CreatePZ())}) }

func (m *model) freePZ() {
	pz := pick(m, m.pzs)
	users := live(m.eps, func(ep *modelEP) bool { return ep.pz == pz }) + live(m.lmrs, func(lmr *modelLMR) bool { return lmr.pz == pz })
	if m.gives(pz.real.Free(), rule{pz.freed, 0x8005000f}, rule{users > 0, 0x80070052}) {
		pz.freed = true
	}
}

func (m *model) createEVD() {
	m.evds = append(m.evds, &modelEVD{real: must(m.ia.CreateEVD(EVDConfig{QueueLen: 16, Flags: EVDConnection}))})
}

func (m *model) freeEVD() {
	evd := pick(m, m.evds)
	if m.gives(evd.real.Free(), rule{evd.freed, 0x80050000}, rule{live(m.eps, func(ep *modelEP) bool { return ep.conn == evd }) > 0, 0x80070049}) {
		evd.freed = true
	}
}

// drawConfig mostly gives a whole one.
func (m *model) drawConfig() (config EPConfig, pz *modelPZ, conn *modelEVD, rules []rule) {
	config = EPConfig{RecvEVD: m.dtos, RequestEVD: m.dtos, Attr: &EPAttr{RecvDTOs: 2, RequestDTOs: 2}}
	if m.often() {
		pz = pick(m, m.pzs)
		config.PZ, rules = pz.real, append(rules, rule{pz.freed, 0x8005000f})
	}
	if m.often() {
		conn = pick(m, m.evds)
		config.ConnectEVD, rules = conn.real, append(rules, rule{conn.freed, 0x80050017})
	}
	return config, pz, conn, rules
}

func (m *model) createEP() {
	config, pz, conn, rules := m.drawConfig()
	if ep, err := m.ia.CreateEP(config); m.gives(err, rules...) {
		m.eps = append(m.eps, &modelEP{real: ep, pz: pz, conn: conn})
	}
}

func (m *model) modify() {
	ep := pick(m, m.eps)
	config, pz, conn, rules := m.drawConfig()
	rules = slices.Concat([]rule{ep.stale(), ep.in(0, 2, 7)}, rules, []rule{{pz == nil && ep.receives > 0, 0x80070000}})
	if m.gives(ep.real.Modify(config), rules...) {
		ep.pz, ep.conn = pz, conn
	}
}

func (m *model) reset() {
	if ep := pick(m, m.eps); m.gives(ep.real.Reset(), ep.stale(), ep.in(0, 11)) {
		ep.state = Unconnected
	}
}

func (m *model) freeEP() {
	if ep := pick(m, m.eps); m.gives(ep.real.Free(), ep.stale(), ep.in(0, 6, 9, 10, 11, 12)) {
		m.breakOff(ep)
		m.flushes(ep)
		ep.freed = true
	}
}

func (m *model) createLMR() {
	pz := pick(m, m.pzs)
	if lmr, err := pz.real.CreateLMR(8, AllPrivileges); m.gives(err, rule{pz.freed, 0x8005000f}) {
		m.lmrs = append(m.lmrs, &modelLMR{real: lmr, pz: pz, rmr: must(pz.real.CreateRMR())})
	}
}

func (m *model) bind() {
	lmr, ep, local := pick(m, m.lmrs), m.pickEP(Connected), Segment{}
	if ep.sends > 0 {
		m.Skip("it would wait behind a Send")
	}
	if m.often() {
		local = Segment{LMR: lmr.real, Length: 8}
	}
	_, err := lmr.rmr.Bind(ep.real, local, RemoteRead, 0, 0)
	if m.gives(err, rule{lmr.freed, 0x8005000e}, ep.stale(), ep.in(9), rule{ep.pz != lmr.pz, 0x80060027}) {
		if event := must(m.dtos.Wait(m.ctx)); event.Number != RMRBindCompletion || event.Status != DTOSuccess {
			m.Fatalf("the bind gave %v, %v", event.Number, event.Status)
		}
		lmr.bound = local.Length > 0
	}
}

func (m *model) freeLMR() {
	lmr := pick(m, m.lmrs)
	gone := m.gives(lmr.real.Free(), rule{lmr.freed, 0x8005000d}, rule{lmr.bound, 0x80070000})
	if m.gives(lmr.rmr.Free(), rule{lmr.freed, 0x8005000e}) && !gone {
		m.gives(lmr.real.Free())
	}
	lmr.freed = true
}

// pickEP mostly returns one in that state, if there is any.
func (m *model) pickEP(state EPState) *modelEP {
	if fit := slices.DeleteFunc(slices.Clone(m.eps), func(ep *modelEP) bool { return ep.freed || ep.state != state }); len(fit) > 0 && m.often() {
		return pick(m, fit)
	}
	return pick(m, m.eps)
}

func (m *model) createPSP() {
	flag := PSPProvider
	if m.often() {
		flag = PSPConsumer
	}
	psp := must(m.ia.CreatePSP(0, m.requests, flag))
	m.sps = append(m.sps, &modelSP{real: psp, qualifier: must(psp.Query()).Qualifier, provider: flag == PSPProvider})
}

func (m *model) createRSP() {
	ep := pick(m, m.eps)
	if rsp, err := m.ia.CreateRSP(0, ep.real, m.requests); m.gives(err, ep.stale(), ep.in(0)) {
		m.sps = append(m.sps, &modelSP{real: rsp, qualifier: must(rsp.Query()).Qualifier, isRSP: true, reserved: ep})
		ep.state = Reserved
	}
}

func (m *model) freeSP() {
	sp := pick(m, m.sps)
	if m.gives(sp.real.Free(), rule{sp.freed && sp.isRSP, 0x80050011}, rule{sp.freed, 0x80050010}) {
		sp.freed = true
		if sp.reserved != nil {
			sp.reserved.state = Unconnected
		}
	}
}

func (m *model) connect() {
	ep, sp := m.pickEP(Unconnected), pick(m, m.sps)
	params := paramsFor(sp.qualifier)
	if sp.freed {
		params.Addr = loopback.Next() // since another may have its port by now
	}
	if !m.gives(ep.real.Connect(params), append([]rule{ep.stale(), ep.in(0)}, ep.configured()...)...) {
		return
	}
	ep.state = ActiveConnectionPending
	switch {
	case sp.freed:
		m.ends(ep, ConnectionNonPeerRejected)
		return
	case sp.isRSP && sp.reserved == nil:
		m.ends(ep, ConnectionPeerRejected)
		return
	}
	cr := &modelCR{real: must(m.requests.Wait(m.ctx)).CR, from: ep}
	m.crs = append(m.crs, cr)
	switch {
	case sp.isRSP:
		cr.own, sp.reserved.state, sp.reserved = sp.reserved, PassiveConnectionPending, nil
	case sp.provider:
		cr.own = &modelEP{real: must(cr.real.Query()).EP, state: TentativeConnectionPending}
		m.eps = append(m.eps, cr.own)
	}
}

func (m *model) accept() {
	cr := pick(m, m.crs)
	ep, given := cr.own, (*EP)(nil)
	if (ep == nil) == m.often() {
		ep = m.pickEP(Unconnected)
		given = ep.real
	}
	rules := []rule{{cr.freed, 0x80050012}, {(given == nil) == (cr.own == nil), 0x8005000c}}
	if ep != nil {
		rules = slices.Concat(rules, []rule{ep.stale(), {given != nil && ep.state != Unconnected, 0x80070000}}, ep.configured())
	}
	if m.gives(cr.real.Accept(given, nil), rules...) {
		cr.freed, ep.state, ep.peer = true, CompletionPending, cr.from
		if cr.from != nil {
			cr.from.peer = ep
		}
	}
}

// openGate lets an acceptance reach the wire.
func (m *model) openGate() {
	ep := m.pickEP(CompletionPending)
	if ep.freed || ep.state != CompletionPending || ep.peer == nil {
		m.Skip("no peer waits for it")
	}
	qp, _ := ep.real.pair.qp.(*gatedQP)
	close(qp.gate)
	for _, end := range []*modelEP{ep, ep.peer} {
		m.await(end, ConnectionEstablished)
		end.state = Connected
	}
}

func (m *model) reject() {
	cr := pick(m, m.crs)
	if !m.gives(cr.real.Reject(nil), rule{cr.freed, 0x80050012}) {
		return
	}
	cr.freed = true
	m.ends(cr.from, ConnectionPeerRejected)
	if own := cr.own; own != nil {
		own.freed, own.state = own.state == TentativeConnectionPending, Unconnected
		if own.freed {
			m.flushes(own)
		}
	}
}

func (m *model) disconnect() {
	ep, flag := m.pickEP(Connected), Abrupt
	if m.often() {
		flag = Graceful
	}
	switch again := (rule{flag == Graceful && ep.state == DisconnectPending, 0x80060025}); {
	case !m.gives(ep.real.Disconnect(flag), ep.stale(), ep.in(6, 9, 10, 11, 12), again):
	case flag == Graceful && ep.state == Connected && ep.sends > 0:
		ep.state = DisconnectPending
	default:
		m.breakOff(ep)
	}
}

func (m *model) postRecv() {
	ep := pick(m, m.eps)
	if m.gives(ep.real.PostRecv(nil, uint64(slices.Index(m.eps, ep))), ep.stale(), rule{ep.pz == nil, 0x80070038}, rule{ep.receives == 2, 0x80030002}) {
		ep.receives++
		if ep.state == Disconnected {
			m.flushes(ep)
		}
	}
}

func (m *model) postSend() {
	ep := m.pickEP(Connected)
	unconnected := rule{ep.in(9, 11).applies, 0x8007002e}
	if m.gives(ep.real.PostSend(nil, uint64(slices.Index(m.eps, ep)), 0), ep.stale(), unconnected, rule{ep.sends == 2, 0x80030002}) {
		ep.sends++
		if ep.state == Disconnected {
			m.flushes(ep)
		}
	}
}
