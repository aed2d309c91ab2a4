package harness

import (
	"fmt"

	"github.com/krpingd/krpingd/verbs"
)

// Datagrams is what the datagram QPs of one user share.
type Datagrams struct {
	Memory         []byte
	Key            verbs.Key
	Sends, Arrived verbs.CQ

	scope  *Scope
	device verbs.Device
	pd     verbs.PD
}

// OpenDatagrams registers size bytes, and makes two CQs of that depth. It leaves everything with scope, also if it fails.
func OpenDatagrams(scope *Scope, device verbs.Device, size, depth int) (_ *Datagrams, err error) {
	d := &Datagrams{scope: scope, device: device}
	if d.pd, err = device.CreatePD(); err != nil {
		return nil, err
	}
	scope.Add(d.pd.Close)
	buffer, err := device.Alloc(size)
	if err != nil {
		return nil, err
	}
	scope.Add(buffer.Close)
	region, err := d.pd.Register(buffer.Bytes(), verbs.LocalWrite)
	if err != nil {
		return nil, err
	}
	scope.Add(region.Close)
	d.Memory, d.Key = buffer.Bytes()[:size], region.LocalKey()
	for _, cq := range []*verbs.CQ{&d.Sends, &d.Arrived} {
		if *cq, err = device.CreateCQ(depth); err != nil {
			return nil, err
		}
		scope.Add((*cq).Close)
	}
	return d, nil
}

// NewQP returns a datagram QP that is ready to receive.
func (d *Datagrams) NewQP(local verbs.LocalPath, depth int) (verbs.QP, verbs.QPAddress, error) {
	qp, err := d.device.CreateQP(verbs.QPConfig{
		PD: d.pd, SendCQ: d.Sends, RecvCQ: d.Arrived, SendDepth: depth, RecvDepth: depth, Datagram: true,
	})
	if err != nil {
		return nil, verbs.QPAddress{}, err
	}
	d.scope.Add(qp.Close)
	addr, err := qp.Prepare(local)
	return qp, addr, err
}

// CheckDatagram returns nil if a completion of one of the QPs is a success.
func CheckDatagram(c verbs.Completion, qps ...verbs.QP) error {
	if c.Status == verbs.Success {
		return nil
	}
	for _, qp := range qps {
		if err := qp.Err(); err != nil {
			return err
		}
	}
	return fmt.Errorf("its completion says: %v", c.Status)
}
