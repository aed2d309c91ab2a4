package krping

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/krpingd/krpingd/verbs"
)

// pingDepth is the most work that a ping posts at once.
const pingDepth = 4

// An endpoint is the verbs objects of one end.
type endpoint struct {
	*run
	device verbs.Device
	info   verbs.DeviceInfo
	mode   MemMode
	// request is the one that a server accepts.
	request verbs.Request
	// peerIsKrpingd says that the test ends with a goodbye.
	peerIsKrpingd bool

	pd verbs.PD
	cq verbs.CQ
	qp verbs.QP
	// owned is the rest, oldest first.
	owned []io.Closer

	inbox, outbox verbs.SGE
	// data is a server's one buffer, or a client's source and sink.
	data []dataBuffer
	// slot is the fast-registration region or the window, in the modes that have one.
	slot keySlot

	workState
	bench
}

// checkDevice is the step before a test takes any resources.
func (r *run) checkDevice(device verbs.Device) (*endpoint, error) {
	info := device.Info()
	mode, err := r.config.modeOn(info)
	if err != nil {
		return nil, err
	}
	r.update(func(s *Status) { s.Device, s.MemMode = info.Name, mode })
	if mode == FastReg {
		r.trace(fmt.Sprintf("Fastreg supported - device_cap_flags %#x", uint32(info.Features)))
	}
	return &endpoint{run: r, device: device, info: info, mode: mode}, nil
}

// open makes all that the endpoint needs. The caller calls close, whatever this returns.
func (e *endpoint) open() (err error) {
	if e.pd, err = e.device.CreatePD(); err != nil {
		return fmt.Errorf("cannot create a PD: %w", err)
	}
	e.owned = append(e.owned, e.pd)
	e.trace("created pd " + pointer(e.pd))
	if err := e.openQueues(); err != nil {
		return err
	}
	e.trace("krping: krping_setup_buffers called on cb " + pointer(e))
	if err := e.openMemory(); err != nil {
		return fmt.Errorf("cannot register memory: %w", err)
	}
	e.trace("krping: allocated & registered buffers...")
	return e.postReceive()
}

func (e *endpoint) openQueues() error {
	sendDepth, signaled := max(e.config.txDepth, pingDepth), pingDepth
	if kind := e.config.kind(); kind == Bandwidth || kind == FastRegLoop {
		sendDepth = min(sendDepth+1, e.info.Limits.QueueDepth) // with a probe
		signaled = sendDepth
	}
	cq, err := e.device.CreateCQ(signaled + pingDepth)
	if err != nil {
		return fmt.Errorf("cannot create a CQ: %w", err)
	}
	e.cq = cq
	e.trace("created cq " + pointer(cq))
	qp, err := e.device.CreateQP(verbs.QPConfig{
		PD: e.pd, SendCQ: cq, RecvCQ: cq, SendDepth: sendDepth, RecvDepth: 1,
	})
	if err != nil {
		return fmt.Errorf("cannot create a QP: %w", err)
	}
	e.qp = qp
	e.packets.Watch(qp)
	e.trace("created qp " + pointer(qp))
	return nil
}

// renewQueues replaces a QP whose one attempt to connect has failed.
func (e *endpoint) renewQueues() error {
	if err := e.closeQueues(); err != nil {
		return err
	}
	if err := e.openQueues(); err != nil {
		return err
	}
	return e.postReceive()
}

func (e *endpoint) closeQueues() (err error) {
	if e.qp != nil {
		err = e.qp.Close()
	}
	if e.cq != nil {
		err = cmp.Or(err, e.cq.Close())
	}
	e.qp, e.cq = nil, nil
	return err
}

// close frees everything. It returns result, or its own failure if the test had none.
func (e *endpoint) close(result error) error {
	e.trace("krping_free_buffers called on cb " + pointer(e))
	err := e.closeQueues()
	for _, object := range slices.Backward(e.owned) {
		err = cmp.Or(err, object.Close())
	}
	if result == nil && err != nil {
		return fmt.Errorf("cannot free the test's resources: %w", err)
	}
	return result
}

func (e *endpoint) connParams(privateData []byte) verbs.ConnParams {
	return verbs.ConnParams{PrivateData: privateData, IRD: 1, ORD: 1, TOS: uint8(e.config.tos), CRC: e.config.crc}
}

func (e *endpoint) noteEstablished(conn verbs.ConnInfo) {
	e.peerIsKrpingd = fromKrpingd(conn.PrivateData)
	if e.peerIsKrpingd && e.config.role == Client {
		e.config.adoptWelcome(conn.PrivateData)
	}
	if c := &e.config; c.validate && !e.peerIsKrpingd && c.kind() == WriteLatency {
		c.validate = false
		e.log("validate is off: wlat can check only the data of a krpingd peer, since another's may still be arriving")
	}
	e.update(func(s *Status) {
		s.Connected, s.Local, s.Peer, s.Validate = true, conn.Local, conn.Remote, e.config.validate
	})
	e.traceEvent(established, e.request)
	e.trace("ESTABLISHED")
}
