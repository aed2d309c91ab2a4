package krping

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/ibverbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
	"github.com/krpingd/krpingd/verbs/roce"
)

// BenchmarkIteration gives the time of one iteration by the test's own clock. With the tag ibverbs, under
// scripts/lab/modelnic/run, it has the model NIC too.
func BenchmarkIteration(b *testing.B) {
	loopback := netip.MustParseAddr("127.0.0.1")
	benchmarkOn(b, iwarp.New(iwarp.Config{}), loopback)
	benchmarkOn(b, roce.New(roce.Config{}), loopback)
	if addr, err := netip.ParseAddr(os.Getenv("MODELNIC_ADDR")); err == nil {
		var provider ibverbs.Provider
		testenv.CloseLater(b, &provider)
		device, err := provider.Serving(addr)
		testenv.Must(b, err)
		benchmarkOn(b, device, addr)
	}
}

func benchmarkOn(b *testing.B, device verbs.Device, addr netip.Addr) {
	env := Env{Device: func(string, netip.Addr) (verbs.Device, error) { return device, nil }}
	for _, options := range []string{"size=64", "rlat,poll,size=8", "wlat,poll,size=8", "bw,size=8", "bw,size=64k", "bw,op=send,size=64k"} {
		b.Run(device.Info().Name+"/"+options, func(b *testing.B) {
			ctx, cancel := context.WithCancel(b.Context())
			defer cancel()
			server, err := Parse("server,addr=" + addr.String())
			testenv.Must(b, err)
			served := make(chan error, 1)
			go func() { served <- server.Run(ctx, env) }()
			testenv.Eventually(b, "a listener", func() bool { return server.Status().Local.IsValid() })
			client, err := Parse(fmt.Sprintf("client,addr=%v,port=%d,count=%d,%s", addr, server.Status().Local.Port(), b.N, options))
			testenv.Must(b, err)
			testenv.Must(b, client.Run(ctx, env))
			testenv.Must(b, <-served)
			b.ReportMetric(float64(client.Status().Elapsed)/float64(b.N), "ns/op")
		})
	}
}
