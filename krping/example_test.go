package krping_test

import (
	"context"
	"fmt"
	"log"

	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs/devices"
)

// A server and a client in one process. The client retries until the server listens.
func Example() {
	server, err := krping.Parse("server,addr=127.0.7.2,port=9999,wait=10")
	if err != nil {
		log.Fatal(err)
	}
	client, err := krping.Parse("client,addr=127.0.7.2,port=9999,wait=10,count=100,validate")
	if err != nil {
		log.Fatal(err)
	}

	set := devices.New()
	defer set.Close()
	env := krping.Env{Device: set.Choose}
	served := make(chan error)
	go func() { served <- server.Run(context.Background(), env) }()
	fmt.Println("client:", client.Run(context.Background(), env), client.Status().Iterations)
	fmt.Println("server:", <-served, server.Status().Counters.ReadBytes)
	// Output:
	// client: <nil> 100
	// server: <nil> 6400
}
