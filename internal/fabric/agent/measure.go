package agent

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// A ping is several packets on any link.
	pingSize, readSize, writeSize = 16 << 10, 8, 64 << 10
	// maxClients is room for the partner, and for what is left of those that have fallen silent.
	maxClients, clientLimit = 32, 20 * time.Second
)

var errNoPartner = errors.New("this server belongs to a run of krpingd fabric, and takes only the tests of that run")

// serve waits a little for a port that is in use, as it is by the agent of a run that has just been ended.
func (a *agent) serve(ctx context.Context, e *endpoint) (s Server, err error) {
	for range 25 {
		s, err = a.startServer(ctx, e)
		if !errors.Is(err, unix.EADDRINUSE) || timeout.Sleep(ctx, 200*time.Millisecond) != nil {
			break
		}
	}
	return s, err
}

func (a *agent) startServer(ctx context.Context, e *endpoint) (Server, error) {
	device, err := a.node.Device(e.Addr.Addr())
	if err != nil {
		return Server{}, err
	}
	test, err := krping.Parse(fmt.Sprintf("server,persist,addr=%v,port=%d,timeout=5", e.Addr.Addr(), a.port))
	if err != nil {
		return Server{}, err
	}
	var clients atomic.Int32
	ready, ended := make(chan struct{}), make(chan error, 1)
	env := doctor.QuietEnv(device)
	env.Ready = func() { close(ready) }
	env.RunClient = func(ctx context.Context, client *krping.Test) error {
		defer clients.Add(-1)
		if clients.Add(1) > maxClients || !isPartner(client.Status()) {
			return errNoPartner
		}
		ctx, cancel := context.WithTimeout(ctx, clientLimit)
		defer cancel()
		return client.Run(ctx, doctor.QuietEnv(device))
	}
	a.workers.Go(func() { ended <- test.Run(ctx, env) })
	select {
	case <-ready:
		e.device = device
		return Server{Device: device.Info().Name, Transport: device.Info().Transport, Port: test.Status().Local.Port()}, nil
	case err := <-ended:
		return Server{}, errors.Join(err, ctx.Err())
	}
}

// A stage is one of the krping tests that make up a Test.
type stage struct {
	name, options string
	note          func(*krping.Test)
}

// stages take each figure from a test of its own, so that checking the data costs neither.
func (e *endpoint) stages(t Test, f *Figures) []stage {
	length, depth, crc := 1, 8, "" // with little in flight, a link that is very slow is still measured
	if t.IsThorough {
		length = 3
	}
	if e.Kind == NIC {
		depth = 64
	}
	if e.device.Info().Features.Has(verbs.MPACRC) {
		crc = "crc"
	}
	return []stage{
		{"validated pings", fmt.Sprintf("validate,size=%d,count=%d,duration=%dms,%s", pingSize, 32*length, 50*length, crc), func(*krping.Test) {}},
		{"latency", fmt.Sprintf("rlat,size=%d,count=%d,duration=%dms", readSize, 200*length, 30*length), func(test *krping.Test) {
			latency, _ := test.Latency()
			f.LatencyUS = float64(latency.P50) / float64(time.Microsecond)
		}},
		{"bandwidth", fmt.Sprintf("bw,size=%d,txdepth=%d,warmup=10ms,duration=%dms", writeSize, depth, 80*length), func(test *krping.Test) {
			if s := test.Status(); s.Elapsed > 0 {
				f.Gbps = 8 * float64(s.PayloadBytes) / float64(s.Elapsed.Nanoseconds())
			}
		}},
	}
}

func (e *endpoint) measure(ctx context.Context, t Test) (f Figures) {
	if owner, by := route.Detour(t.From, t.To.Addr()); by != "" { // and the figures would be those of another port
		return Figures{Error: fmt.Sprintf("the packets of %s leave by %s", owner, by)}
	}
	ctx, cancel := context.WithTimeoutCause(ctx, t.limit(), fmt.Errorf("not over in %v", t.limit()))
	defer cancel()
	before := doctor.SignsOfLoss(e.device, e.Number)
	for _, s := range e.stages(t, &f) {
		test, err := e.run(ctx, t, s.options)
		if err != nil {
			f.Error, f.IsCorrupt = s.name+": "+err.Error(), doctor.IsCorruption(err)
			break
		}
		s.note(test)
		if packets := test.Status().Transport; packets != nil {
			f.Repairs += packets.NAKsSent.Sequence + packets.NAKsReceived.Sequence + packets.Timeouts
		}
	}
	f.Repairs += max(doctor.SignsOfLoss(e.device, e.Number), before) - before
	return f
}

func (e *endpoint) run(ctx context.Context, t Test, options string) (*krping.Test, error) {
	test, err := krping.Parse(fmt.Sprintf("client,src=%v,addr=%v,port=%d,wait=0,timeout=%g,mem_mode=mr,%s", t.From, t.To.Addr(), t.To.Port(), t.patience().Seconds(), options))
	if err != nil {
		return nil, err
	}
	return test, test.Run(ctx, doctor.QuietEnv(e.device))
}
