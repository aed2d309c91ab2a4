package dtest

import (
	"cmp"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// objects are a test's DAT objects. Each has a scope of its own, since the trace does not free them
// in the reverse order of their making.
type objects struct {
	ia       *kdapl.IA
	info     kdapl.IAInfo
	pz       *kdapl.PZ
	requests *dapl.Events
	link     dapl.Link
	// depth is how many Writes may be in flight.
	depth int

	// The peer writes to target and reads from readable. Reads and pings come into the slots of inbox.
	target, source, readable, inbox dapl.Buffer
	keyOut, keysIn                  dapl.Buffer

	scopes struct {
		ia, pz, target, source, cr, conn, request, receive, ep, keyOut, keysIn dapl.Scope
	}
	disconnecting bool
}

func (t *test) createAll(adapter string) error {
	// The trace starts with the buffers' addresses, which are known only once there is a PZ.
	t.holding = t.verbose
	allocated := ""
	err := t.openAdapter(adapter)
	if err == nil {
		err = t.registerMemory()
	}
	if err == nil {
		allocated = fmt.Sprintf("Allocated RDMA buffers (r:%s,s:%s) len %d", start(t.target), start(t.source), t.size)
	}
	t.release(allocated)
	if err != nil {
		return err
	}
	if err := t.createEP(); err != nil {
		return err
	}
	return t.registerMessages()
}

func start(b dapl.Buffer) string { return address(&b.Bytes[0]) }

func (t *test) openAdapter(name string) (err error) {
	if err := timed(&t.open, func() error { t.ia, err = t.Open(&t.scopes.ia, name); return err }); err != nil {
		return err
	}
	t.trace("Opened Interface Adaptor")
	if t.info, err = t.Describe(t.ia); err != nil {
		return err
	}
	t.depth = min(max(2*t.signalEvery, 128), t.info.MaxDTOs-1)
	switch {
	case t.size > t.info.MaxMessageSize:
		return errno.Errorf(unix.EOPNOTSUPP, "adapter %s cannot do -b %d: its longest message has %d bytes", name, t.size, t.info.MaxMessageSize)
	case t.signalEvery > t.depth:
		return errno.Errorf(unix.EOPNOTSUPP, "adapter %s cannot do -S %d: it queues %d Writes", name, t.signalEvery, t.depth)
	}
	t.trace("Create Protection Zone")
	if err := timed(&t.pzCreate, func() error { t.pz, err = t.scopes.pz.CreatePZ(t.ia); return err }); err != nil {
		return err
	}
	t.trace("Created Protection Zone")
	return nil
}

func (t *test) register(b *dapl.Buffer, scope *dapl.Scope, size int, privileges kdapl.Privileges) error {
	return timed(&t.lmrCreate, func() (err error) {
		*b, err = scope.CreateBuffer(t.pz, size, privileges)
		return err
	})
}

func (t *test) registerMemory() error {
	t.trace("Register RDMA memory")
	if err := t.register(&t.target, &t.scopes.target, t.size, kdapl.RemoteRead|kdapl.RemoteWrite); err != nil {
		return err
	}
	t.trace("Registered Receive RDMA Buffer %s", start(t.target))
	if err := t.register(&t.source, &t.scopes.source, t.size, kdapl.LocalRead); err != nil {
		return err
	}
	t.trace("Registered Send RDMA Buffer %s", start(t.source))
	inboxLen := 1 // for a probe
	if !t.pingPong && !t.writeOnly {
		// Only one ping is on its way at a time, so large ones share their memory.
		inboxLen = min(max((1<<20)/t.size, 1), pings) * t.size
		if err := t.register(&t.readable, &t.scopes.source, t.size, kdapl.RemoteRead); err != nil {
			return err
		}
	}
	if err := t.register(&t.inbox, &t.scopes.target, inboxLen, t.info.ReadSink); err != nil {
		return err
	}
	t.trace("Register RDMA memory done")
	return nil
}

func (t *test) createEP() (err error) {
	attr := &kdapl.EPAttr{RecvDTOs: keyMessages + pings, RequestDTOs: t.depth + 1, Segments: 1}
	t.trace("Create events")
	for _, evd := range []struct {
		name   string
		events **dapl.Events
		scope  *dapl.Scope
		length int
		flags  kdapl.EVDFlags
	}{
		{"cr_evd", &t.requests, &t.scopes.cr, 8, kdapl.EVDCR},
		{"con_evd", &t.link.Conn, &t.scopes.conn, 8, kdapl.EVDConnection},
		{"dto_req_evd", &t.link.Requests, &t.scopes.request, attr.RequestDTOs, kdapl.EVDDTO},
		{"dto_rcv_evd", &t.link.Receives, &t.scopes.receive, attr.RecvDTOs, kdapl.EVDDTO},
	} {
		mode := t.mode
		if mode == dapl.Poll && evd.flags == kdapl.EVDCR {
			mode = dapl.Block // a server may wait for hours
		}
		if err := timed(&t.evdCreate, func() error { *evd.events, err = evd.scope.CreateEvents(t.ia, evd.length, evd.flags, mode); return err }); err != nil {
			return err
		}
		t.trace("%s created %s", evd.name, address((*evd.events).EVD))
	}
	t.trace("Create events done")
	if err := timed(&t.epCreate, func() error { return t.link.CreateEP(&t.scopes.ep, t.ia, t.pz, attr) }); err != nil {
		return err
	}
	t.trace("EP created %s", address(t.link.EP))
	return nil
}

func (t *test) registerMessages() error {
	if err := t.register(&t.keyOut, &t.scopes.keyOut, keyLen, kdapl.LocalRead); err != nil {
		return err
	}
	t.trace("Registering send Message Buffer %s, len %d", start(t.keyOut), keyLen)
	t.trace("Registered send Message Buffer %s", start(t.keyOut))
	if err := t.register(&t.keysIn, &t.scopes.keysIn, keyMessages*keyLen, kdapl.LocalWrite); err != nil {
		return err
	}
	t.trace("Registering Receive Message Buffer %s", start(t.keysIn))
	t.trace("Registered Receive Message Buffer %s", start(t.keysIn))
	for i := range keyMessages {
		t.trace("Posting Receive Message Buffer %s", address(&t.keysIn.Bytes[i*keyLen]))
		if err := t.link.PostEarly(t.keysIn.Segments(i*keyLen, keyLen, 1)); err != nil {
			return err
		}
		t.trace("Registered Receive Message Buffer %s", start(t.keysIn))
	}
	return nil
}

// freeAll frees whatever was made, and traces that.
func (t *test) freeAll() (err error) {
	s := &t.scopes
	free := func(scope *dapl.Scope, total *time.Duration, before, after string) {
		if !scope.Empty() {
			t.trace("%s", before)
			if failure := timed(total, scope.Free); failure != nil {
				err = cmp.Or(err, failure)
			} else {
				t.trace("%s", after)
			}
		}
	}
	evd := func(e *dapl.Events) string { return address(cmp.Or(e, new(dapl.Events)).EVD) }
	traceIf := func(made bool, line string) {
		if made {
			t.trace("%s", line)
		}
	}
	traceIf(t.link.EP != nil && !t.disconnecting, "Disconnect and Free EP "+address(t.link.EP))
	free(&s.keyOut, &t.lmrFree, "Unregister send message h_lmr "+address(t.keyOut.LMR), "Unregistered send message Buffer")
	free(&s.keysIn, &t.lmrFree, "Unregister recv message h_lmr "+address(t.keysIn.LMR), "Unregistered recv message Buffer")
	free(&s.ep, &t.epFree, "Free EP "+address(t.link.EP), "Freed EP")
	traceIf(t.requests != nil, "destroy events")
	free(&s.cr, &t.evdFree, "Free cr EVD "+evd(t.requests), "Freed cr EVD")
	free(&s.conn, &t.evdFree, "Free conn EVD "+evd(t.link.Conn), "Freed conn EVD")
	free(&s.receive, &t.evdFree, "Free RCV dto EVD "+evd(t.link.Receives), "Freed dto EVD")
	free(&s.request, &t.evdFree, "Free REQ dto EVD "+evd(t.link.Requests), "Freed dto EVD")
	traceIf(t.requests != nil, "destroy events done")
	free(&s.target, &t.lmrFree, "Unregister h_lmr "+address(t.target.LMR), "Unregistered Recv Buffer")
	free(&s.source, &t.lmrFree, "Unregister h_lmr "+address(t.source.LMR), "Unregistered send Buffer")
	traceIf(t.target.LMR != nil, "unregister_rdma_memory")
	traceIf(t.target.LMR != nil, "unregister_rdma_memory done")
	free(&s.pz, &t.pzFree, "Freeing pz", "Freed pz")
	free(&s.ia, &t.close, "Closing Interface Adaptor", "Closed Interface Adaptor")
	return err
}
