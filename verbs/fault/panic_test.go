package fault

import (
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type brokenDevice struct{ verbs.Device }

func (d brokenDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	inner, err := d.Device.CreateQP(config)
	return &brokenQP{QP: inner}, err
}

// A brokenQP panics in its first Done.
type brokenQP struct {
	verbs.QP
	called atomic.Bool
}

func (q *brokenQP) Done() <-chan struct{} {
	if !q.called.Swap(true) {
		panic("oops")
	}
	return q.QP.Done()
}

func TestAPanicFailsOneQP(t *testing.T) {
	d, err := New(Fault{Kind: Reject}).Open(brokenDevice{iwarp.New(iwarp.Config{})})
	testenv.Must(t, err)
	domain, err := d.CreatePD()
	testenv.Must(t, err)
	queue, err := d.CreateCQ(1)
	testenv.Must(t, err)
	q, err := d.CreateQP(verbs.QPConfig{PD: domain, SendCQ: queue, RecvCQ: queue, SendDepth: 1})
	testenv.Must(t, err)
	testenv.CloseLater(t, q)
	select {
	case <-q.Done():
	case <-testenv.Context(t).Done():
	}
	testenv.Fails(t, q.Err(), unix.EIO, "panic: oops")
}
