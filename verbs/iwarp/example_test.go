package iwarp_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// One end reads the other's memory over loopback. The end that is read does nothing to help.
func Example() {
	ctx := context.Background()
	device := iwarp.New(iwarp.Config{})
	pd, cq := must(device.CreatePD()), must(device.CreateCQ(4))
	defer pd.Close()
	defer cq.Close()

	buffer := must(device.Alloc(10))
	defer buffer.Close()
	source, sink := buffer.Bytes()[:5], buffer.Bytes()[5:]
	copy(source, "hello")
	sourceMR, sinkMR := must(pd.Register(source, verbs.RemoteRead)), must(pd.Register(sink, verbs.LocalWrite))
	defer sourceMR.Close()
	defer sinkMR.Close()

	config := verbs.QPConfig{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 1}
	reader, owner := must(device.CreateQP(config)), must(device.CreateQP(config))
	defer reader.Close()
	defer owner.Close()

	listener := must(device.Listen(netip.MustParseAddrPort("127.0.0.1:0")))
	defer listener.Close()
	go func() { must(must(listener.Next(ctx)).Accept(ctx, owner, verbs.ConnParams{})) }()
	route := must(device.Resolve(ctx, netip.Addr{}, listener.Addr()))
	must(reader.Connect(ctx, route, verbs.ConnParams{}))

	// A real peer would learn sourceMR.Remote() from a Send, or from private data.
	must(reader.PostSend([]verbs.SendRequest{{
		Op: verbs.OpRead, Local: []verbs.SGE{{Bytes: sink, Key: sinkMR.LocalKey()}}, Remote: sourceMR.Remote(),
	}}))
	done := make([]verbs.Completion, 1)
	must(cq.Wait(ctx, done))
	fmt.Printf("%v: %v: %s\n", done[0].Op, done[0].Status, sink)
	// Output: RDMA Read: success: hello
}
