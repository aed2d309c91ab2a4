package kdapl_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Two EPs of one adapter connect, and one sends the other a message.
func Example() {
	ctx, devices := context.Background(), []verbs.Device{iwarp.New(iwarp.Config{})}
	registry := kdapl.NewRegistry(kdapl.RegistryConfig{Devices: func() []verbs.Device { return devices }})
	ia := must(registry.Open("iwarp0a", kdapl.IAConfig{}))
	defer ia.Close(kdapl.Abrupt)

	pz := must(ia.CreatePZ())
	receives := must(ia.CreateEVD(kdapl.EVDConfig{QueueLen: 8, Flags: kdapl.EVDDTO}))
	connections := must(ia.CreateEVD(kdapl.EVDConfig{QueueLen: 8, Flags: kdapl.EVDCR | kdapl.EVDConnection}))
	config := kdapl.EPConfig{PZ: pz, RecvEVD: receives, ConnectEVD: connections}
	client, server := must(ia.CreateEP(config)), must(ia.CreateEP(config))
	outbox, inbox := must(pz.CreateLMR(64, kdapl.LocalRead)), must(pz.CreateLMR(64, kdapl.LocalWrite))
	check(server.PostRecv([]kdapl.Segment{{LMR: inbox, Length: 64}}, 0))

	psp := must(ia.CreatePSP(0, connections, kdapl.PSPConsumer))
	check(client.Connect(kdapl.ConnectParams{
		Addr: netip.MustParseAddr("127.0.0.1"), Qualifier: must(psp.Query()).Qualifier, Timeout: time.Minute,
	}))
	check(must(connections.Wait(ctx)).CR.Accept(server, nil))
	fmt.Println(must(connections.Wait(ctx)).Number, must(connections.Wait(ctx)).Number)

	check(client.PostSend([]kdapl.Segment{{LMR: outbox, Length: copy(outbox.Bytes(), "hello")}}, 0, 0))
	event := must(receives.Wait(ctx))
	fmt.Printf("%s\n", inbox.Bytes()[:event.Length])

	err := pz.Free()
	code, _ := errors.AsType[kdapl.Code](err)
	fmt.Printf("%v %#x\n", errors.Is(err, kdapl.ErrInvalidState), uint32(code))
	// Output:
	// DAT_CONNECTION_EVENT_ESTABLISHED DAT_CONNECTION_EVENT_ESTABLISHED
	// hello
	// true 0x80070052
}
