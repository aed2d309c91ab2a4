package kdapl

import (
	"github.com/krpingd/krpingd/verbs"
)

// CompletionFlags modify a request.
type CompletionFlags uint8

const (
	// Suppress asks for no event if the request succeeds. It then holds its place in the queue until
	// a later one gives an event.
	Suppress CompletionFlags = 0x1
	// BarrierFence makes the request wait for all earlier RDMA Reads.
	BarrierFence CompletionFlags = 0x8
	// More is not DAT's. It is [verbs.More]: a request without this flag follows soon.
	More CompletionFlags = 0x80

	allCompletionFlags = Suppress | BarrierFence | More
)

func (f CompletionFlags) sendFlags() (flags verbs.SendFlags) {
	if f&Suppress != 0 {
		flags |= verbs.Unsignaled
	}
	if f&BarrierFence != 0 {
		flags |= verbs.Fence
	}
	if f&More != 0 {
		flags |= verbs.More
	}
	return flags
}

// PostRecv posts memory for one Send from the peer, in any state. Post it before the peer sends: on
// iWARP a Send that finds no receive breaks the connection.
func (ep *EP) PostRecv(local []Segment, cookie uint64) error {
	if err := checkLive(ep); err != nil {
		return err
	}
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if ep.pair == nil {
		return errNoPZ()
	}
	return ep.pair.postReceive(local, cookie, ep.conn == nil)
}

func errNoPZ() error { return epNotReady.because("the EP has no PZ") }

// PostSend sends local to the peer's oldest receive. Like an RDMA Read or Write it needs a
// [Connected] EP, or a [Disconnected] one, which flushes it.
func (ep *EP) PostSend(local []Segment, cookie uint64, flags CompletionFlags) error {
	return ep.post(OpSend, local, RemoteSegment{}, nil, cookie, flags)
}

// PostWrite copies local to the start of remote.
func (ep *EP) PostWrite(local []Segment, remote RemoteSegment, cookie uint64, flags CompletionFlags) error {
	return ep.post(OpWrite, local, remote, nil, cookie, flags)
}

// PostWriteImmediate is PostWrite that also completes the peer's oldest receive, with four bytes. It
// is OpenFabrics' extension for InfiniBand and RoCE.
func (ep *EP) PostWriteImmediate(local []Segment, remote RemoteSegment, immediate [4]byte, cookie uint64, flags CompletionFlags) error {
	return ep.post(OpWrite, local, remote, &immediate, cookie, flags)
}

// PostRead fills local from the start of remote. Its memory needs [IAInfo.ReadSink].
func (ep *EP) PostRead(local []Segment, remote RemoteSegment, cookie uint64, flags CompletionFlags) error {
	return ep.post(OpRead, local, remote, nil, cookie, flags)
}

func (ep *EP) post(op Op, local []Segment, remote RemoteSegment, immediate *[4]byte, cookie uint64, flags CompletionFlags) error {
	if err := checkLive(ep); err != nil {
		return err
	}
	ep.mu.Lock()
	defer ep.mu.Unlock()
	request, length, err := ep.newRequest(op, local, remote, flags)
	if err != nil {
		return err
	}
	if immediate != nil {
		request.Op, request.Immediate = verbs.OpWriteImmediate, *immediate
	}
	return ep.pair.postRequest(request, record{cookie: cookie, op: op, length: length, suppressed: flags&Suppress != 0})
}

// newRequest checks a DTO, with the EP's lock held. The request's list is valid until the next.
func (ep *EP) newRequest(op Op, local []Segment, remote RemoteSegment, flags CompletionFlags) (request verbs.SendRequest, length int, err error) {
	p := ep.pair
	if p == nil || ep.state != Connected && ep.state != Disconnected {
		return request, 0, epUnconnected.because("cannot post a %v in state %v", op, ep.state)
	}
	if p.list, length, err = p.pz.gather(p.list[:0], op, local, p.attr.Segments); err != nil {
		return request, 0, err
	}
	switch {
	case flags&^allCompletionFlags != 0:
		return request, 0, ErrInvalidParameter.because("%#x is not a set of completion flags", flags)
	case op != OpSend && length > remote.Length:
		return request, 0, ErrLength.because("the %v has %d bytes, and the remote segment only %d", op, length, remote.Length)
	}
	target := verbs.Remote{Addr: remote.Address, Key: verbs.Key(remote.Context)}
	return verbs.SendRequest{Op: op.verb(), Flags: flags.sendFlags(), Local: p.list, Remote: target}, length, nil
}

// gather checks the memory of a DTO, appends it to list, and returns its length too.
func (pz *PZ) gather(list []verbs.SGE, op Op, local []Segment, maxSegments int) (_ []verbs.SGE, length int, err error) {
	ia := pz.ia
	needed := [...]Privileges{OpSend: LocalRead, OpRecv: LocalWrite, OpRead: ia.readSink(), OpWrite: LocalRead}[op]
	if len(local) > maxSegments {
		return list, 0, badArgument(2).because("the %v has %d segments, and the queue takes %d", op, len(local), maxSegments)
	}
	if most := ia.info.Limits.ReadSGEs; op == OpRead && len(local) > most {
		return list, 0, ErrModelNotSupported.because("adapter %s cannot do an RDMA Read of %d segments: its limit is %d", ia.adapter.Name, len(local), most)
	}
	for i, s := range local {
		switch {
		case !ia.owns(s.LMR):
			return list, 0, kindLMR.errStale()
		case s.LMR.pz != pz:
			return list, 0, (protectionRead + Code(op)).because("segment %d of the %v is in another PZ", i, op)
		case s.LMR.privileges&needed != needed:
			return list, 0, (privilegesRead + Code(op)).because("segment %d of the %v needs the privileges %#x", i, op, needed)
		case !s.inBounds():
			return list, 0, ErrLength.because("segment %d of the %v, %d bytes at offset %d, is outside its LMR", i, op, s.Length, s.Offset)
		}
		list, length = append(list, s.sge()), length+s.Length
	}
	if most := ia.info.Limits.MessageSize; length > most {
		return list, 0, ErrLength.because("the %v has %d bytes, and adapter %s takes at most %d", op, length, ia.adapter.Name, most)
	}
	return list, length, nil
}
