package agent

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// An anonymousDevice connects with no hello, as rping and the kernel module do.
type anonymousDevice struct{ verbs.Device }

func (d anonymousDevice) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := d.Device.CreateQP(config)
	return anonymousQP{qp}, err
}

type anonymousQP struct{ verbs.QP }

func (q anonymousQP) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	params.PrivateData = nil
	return q.QP.Connect(ctx, route, params)
}

func TestTheServerTakesOnlyTestsOfTheSizeThatFabricRuns(t *testing.T) {
	ctx, stop := context.WithCancel(testenv.Context(t))
	a := &agent{node: doctor.Node{Set: devices.NewSet("iwarp0", 0)}}
	defer a.workers.Wait()
	defer stop()
	e := &endpoint{Port: Port{Addr: netip.MustParsePrefix("127.0.0.1/8")}}
	server, err := a.startServer(ctx, e)
	testenv.Must(t, err)
	run := func(device verbs.Device, options string) error {
		test, err := krping.Parse(fmt.Sprintf("client,addr=127.0.0.1,port=%d,%s", server.Port, options))
		testenv.Must(t, err)
		return test.Run(ctx, doctor.QuietEnv(device))
	}

	for _, s := range e.stages(Test{}, new(Figures)) {
		testenv.Must(t, run(e.device, s.options))
	}
	for _, options := range []string{"bw,size=16M,qps=4", "bw,qps=2", "size=65537", "rlat,size=1M", "bw,validate,size=64k"} {
		testenv.Fails(t, run(e.device, "count=4,"+options), unix.ECONNREFUSED, errNoPartner.Error())
	}
	testenv.Fails(t, run(anonymousDevice{e.device}, "count=4,size=16M"), unix.ECONNREFUSED)
}
