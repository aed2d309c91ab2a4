package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

// otherSends is the room in a send queue for a credit, or for the first datagram.
const otherSends = 1

// A lane is one QP of a test, with its CQ and its memory.
type lane struct {
	scope       harness.Scope
	qp          verbs.QP
	cq          verbs.CQ
	own, theirs wire.Keys

	// source is where this end's requests start or land, and target is the peer's to use. The inboxes are the receives'.
	source, target, readBack verbs.SGE
	inboxes                  []verbs.RecvRequest
	credits                  credits
	// expected is where --validate builds the data that a message should have.
	expected []byte

	// These outlast a size: whether receives are posted, how many have completed, and how many atomics have.
	hasReceives       bool
	consumed, atomics uint64
}

func (l *lane) remote() verbs.Remote {
	return verbs.Remote{Addr: l.theirs.Addr, Key: verbs.Key(l.theirs.RKey)}
}

func part(all verbs.SGE, offset, length int) verbs.SGE {
	return verbs.SGE{Bytes: all.Bytes[offset:][:length], Key: all.Key}
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// allocate returns new memory, which the scope frees.
func allocate(scope *harness.Scope, device verbs.Device, size int) ([]byte, error) {
	buffer, err := device.Alloc(size)
	if err != nil {
		return nil, err
	}
	scope.Add(buffer.Close)
	return buffer.Bytes(), nil
}

// register makes a region over memory. The scope closes the region. gpu may be nil.
func register(scope *harness.Scope, pd verbs.PD, gpu *harness.GPUMemory, memory []byte, access verbs.Access) (verbs.SGE, verbs.Remote, error) {
	mr, err := gpu.Register(pd, memory, access)
	if err != nil {
		return verbs.SGE{}, verbs.Remote{}, fmt.Errorf("cannot register memory: %w", err)
	}
	scope.Add(mr.Close)
	return verbs.SGE{Bytes: memory, Key: mr.LocalKey()}, mr.Remote(), nil
}

// registerNew is allocate and then register.
func registerNew(scope *harness.Scope, device verbs.Device, pd verbs.PD, size int, access verbs.Access) (verbs.SGE, verbs.Remote, error) {
	memory, err := allocate(scope, device, size)
	if err != nil {
		return verbs.SGE{}, verbs.Remote{}, err
	}
	return register(scope, pd, nil, memory, access)
}

// createQueues gives a QP one CQ for all its work.
func createQueues(scope *harness.Scope, device verbs.Device, config verbs.QPConfig) (verbs.CQ, verbs.QP, error) {
	cq, err := device.CreateCQ(config.SendDepth + config.RecvDepth)
	if err != nil {
		return nil, nil, err
	}
	scope.Add(cq.Close)
	config.SendCQ, config.RecvCQ = cq, cq
	if config.SRQ != nil {
		config.RecvDepth = 0
	}
	qp, err := device.CreateQP(config)
	if err != nil {
		return nil, nil, err
	}
	scope.Add(qp.Close)
	return cq, qp, nil
}

// slots returns how many places the messages of a size take in turn, and the distance between those. As in perftest
// small ones step through a page, since a NIC waits for one cache line at a time.
func (t *test) slots(size int) (count, stride int) {
	switch {
	case t.isLatency:
		return 1, size
	case t.validates:
		return min(max(checkedBytes/size, 1), checkedSlots), size
	}
	stride = roundUp(size, t.cacheLine)
	return max(t.page/stride, 1), stride
}

// isRelaxed reports whether PCIe may reorder the data, which it may unless somebody looks at that.
func (t *test) isRelaxed() bool {
	return !t.strictOrder && !t.validates && (!t.echoes() || t.usesReceives())
}

func (t *test) access() verbs.Access {
	access := verbs.LocalWrite | map[verb]verbs.Access{
		writeVerb: verbs.RemoteWrite, readVerb: verbs.RemoteRead | t.info.ReadSinkAccess, atomicVerb: verbs.RemoteAtomic,
	}[t.verb]
	if t.readsBack() {
		access |= verbs.RemoteRead | t.info.ReadSinkAccess
	}
	if t.isRelaxed() {
		access |= verbs.RelaxedOrdering
	}
	return access
}

func (t *test) openLanes() (err error) {
	if t.pd, err = t.device.CreatePD(); err != nil {
		return err
	}
	t.scope.Add(t.pd.Close)
	for range t.qps {
		t.lanes = append(t.lanes, &lane{own: wire.Keys{Reads: uint32(t.reads)}})
	}
	for _, open := range []func() error{t.openMemory, t.openExpected, t.openCredits, t.openSRQ} {
		if err := open(); err != nil {
			return err
		}
	}
	t.scope.Add(t.closeLanes)
	for i, l := range t.lanes {
		if err := t.openQueues(l); err != nil && i > 0 {
			return fmt.Errorf("cannot do -q %d: there is room for %d on device %s: %w", t.qps, i, t.info.Name, err)
		} else if err != nil {
			return err
		}
	}
	if most := t.lanes[0].qp.MaxInline(); t.inline > most && !t.isSoftware() { // software copies from the request's memory at no cost
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do -I %d: device %s takes at most %d", t.inline, t.info.Name, most)
	}
	return nil
}

// closeLanes disconnects all at once, since each may wait a moment for its peer.
func (t *test) closeLanes() (err error) {
	var closing sync.WaitGroup
	for batch := range slices.Chunk(t.lanes, max(len(t.lanes)/64, 1)) {
		closing.Go(func() {
			for _, l := range batch {
				if l.qp != nil {
					l.qp.Disconnect()
				}
			}
		})
	}
	closing.Wait()
	for _, l := range t.lanes {
		err = cmp.Or(err, l.scope.Free())
	}
	return err
}

// openMemory makes one region for all lanes or, with --mr_per_qp, one for each.
func (t *test) openMemory() error {
	area, inboxes, header := max(t.size, t.page), 0, 0
	if t.validates {
		area = max(area, min(checkedSlots*t.size, checkedBytes))
	}
	if t.datagrams {
		header = verbs.GRHLen
	}
	stride := roundUp(header+t.size, t.cacheLine)
	if t.receives() && t.validates {
		inboxes = t.receiveDepth()
	} else if t.receives() {
		inboxes = max(t.page/stride, 1)
	}
	area, areas := roundUp(area, t.page), 2+int(one(t.readsBack()))
	each := areas*area + roundUp(inboxes*stride, t.page)
	memory, err := t.allocate(each * t.qps)
	if err != nil {
		return err
	}
	clear(memory) // so that the test meets no page fault
	lanesInRegion := t.qps
	if t.regionPerQP {
		lanesInRegion = 1
	}
	var all verbs.SGE
	var remote verbs.Remote
	noise := rand.NewChaCha8([32]byte{})
	for i, l := range t.lanes {
		at := i % lanesInRegion * each
		if at == 0 {
			if all, remote, err = register(&t.scope, t.pd, t.gpuMemory, memory[i*each:][:lanesInRegion*each], t.access()); err != nil {
				return t.explainRegistration(err)
			}
		}
		l.source, l.target, l.readBack = part(all, at, area), part(all, at+area, area), part(all, at+(areas-1)*area, area)
		l.own.Addr, l.own.RKey = remote.Add(at+area).Addr, uint32(remote.Key)
		_, _ = noise.Read(l.source.Bytes)
		if t.verb == readVerb {
			copy(l.target.Bytes, l.source.Bytes)
		}
		for slot := range inboxes {
			l.inboxes = append(l.inboxes, verbs.RecvRequest{Local: []verbs.SGE{part(all, at+areas*area+slot*stride, header+t.size)}})
		}
	}
	return t.gpuMemory.CopyIn(memory)
}

// receiveDepth has one more than an echo needs, since a receive is posted again after the answer has gone.
func (t *test) receiveDepth() int { return max(t.rxDepth, 2) }

// receivesPerLane is how many receives each lane keeps posted. The lanes split the depth of an SRQ between them,
// except on iWARP, where the credits of each lane promise its sender the whole depth.
func (t *test) receivesPerLane() int {
	if !t.sharesReceives || t.usesCredits(t.info) {
		return t.receiveDepth()
	}
	return (t.receiveDepth() + t.qps - 1) / t.qps
}

func (t *test) openSRQ() (err error) {
	if !t.sharesReceives || !t.receives() {
		return nil
	}
	if t.srq, err = t.pd.CreateSRQ(t.receivesPerLane()*t.qps, 1); err != nil {
		return harness.During("cannot do --use-srq", err)
	}
	t.scope.Add(t.srq.Close)
	return nil
}

// postReceive is for a receive that is no part of a measurement.
func (t *test) postReceive(l *lane, into verbs.SGE) error {
	post := l.qp.PostRecv
	if t.srq != nil {
		post = t.srq.PostRecv
	}
	_, err := post([]verbs.RecvRequest{{Local: []verbs.SGE{into}}})
	return err
}

func (t *test) openQueues(l *lane) (err error) {
	config := verbs.QPConfig{PD: t.pd, SendDepth: t.txDepth + otherSends, RecvDepth: 1, MaxInline: t.inlineWanted(), Datagram: t.datagrams}
	if t.srq != nil { // One lane may take all the receives, so its CQ needs room for them.
		config.SRQ, config.RecvDepth = t.srq, t.receiveDepth()+t.qps
	} else if t.receives() {
		config.RecvDepth = t.receiveDepth()
	}
	if t.readsBack() {
		config.SendDepth = max(t.txDepth, 2) + otherSends
	}
	l.cq, l.qp, err = createQueues(&l.scope, t.device, config)
	if deep, ok := errors.AsType[*verbs.DepthError](err); ok {
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do -t %d: device %s takes at most %d", t.txDepth, t.info.Name, deep.Most-otherSends)
	} else if err != nil {
		return err
	}
	t.meter.Packets.Watch(l.qp)
	return nil
}

// inlineWanted has perftest's defaults for a ConnectX. Another device gives what it can.
func (t *test) inlineWanted() int {
	switch {
	case t.inline != unset:
		return t.inline
	case !t.echoes() || t.gpu != nil:
		return 0
	case t.datagrams:
		return 188
	case t.verb == sendVerb:
		return 236
	}
	return 220
}
