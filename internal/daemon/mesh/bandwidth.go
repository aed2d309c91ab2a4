package mesh

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/doctor"
)

// measureBandwidth runs one burst at a time, for each probe that is up in turn.
func (m *Mesh) measureBandwidth(ctx context.Context) {
	for next := rand.N(1 << 16); timeout.Sleep(ctx, jittered(m.options.BandwidthEvery)) == nil; next++ {
		probes := slices.DeleteFunc(slices.Clone(m.current().probes), func(p *probe) bool { return !p.snapshot().isUp })
		if len(probes) == 0 {
			continue
		}
		p := probes[next%len(probes)]
		gbps, err := p.burst(ctx)
		if err != nil && ctx.Err() == nil {
			m.say(zerolog.WarnLevel, "the bandwidth to %s on %s could not be measured: %v", p.peer, p.device, err)
		}
		p.mu.Lock()
		p.gbps = gbps
		p.mu.Unlock()
	}
}

func (p *probe) burst(ctx context.Context) (gbps float64, err error) {
	t := p.snapshot().target
	device, err := p.mesh.host.Devices.Named(t.deviceName)
	if err != nil {
		return 0, err
	}
	test, err := p.parse(t, "bw,size=64k,txdepth=32,warmup=10ms,duration=100ms")
	if err != nil {
		return 0, err
	}
	if err := test.Run(ctx, doctor.QuietEnv(device)); err != nil {
		return 0, err
	}
	s := test.Status()
	return 8 * float64(s.PayloadBytes) / float64(s.Elapsed.Nanoseconds()), nil
}
