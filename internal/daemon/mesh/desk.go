package mesh

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/rpc"
)

// readCard is the only method of a desk.
const readCard rpc.Method[rpc.None, *card] = "mesh.card"

const (
	// maxCallers bounds the open connections of a desk. Past it the oldest is closed, so idle connections keep nobody out.
	maxCallers = 128
	// callerLimit is how long one connection may stay open.
	callerLimit = 3 * time.Second
	// acceptPause is the wait after a failed accept, as when the process has no descriptor to spare.
	acceptPause = 100 * time.Millisecond
)

// A desk gives this node's card to anyone who asks for it over TCP.
type desk struct {
	// port is 0 if the mesh has no such port.
	port uint16
	card atomic.Pointer[card]
	// isOpen belongs to the goroutine that refreshes.
	isOpen bool

	mu      sync.Mutex
	callers []net.Conn
}

// deskPort returns the port after that of the mesh's server, or 0 if there is none.
func deskPort(meshPort uint16) uint16 {
	if meshPort == 0 {
		return 0
	}
	return meshPort + 1
}

// keepOpen listens unless the desk does so already. The desk's goroutines join workers, and end with ctx.
func (d *desk) keepOpen(ctx context.Context, workers *sync.WaitGroup) error {
	if d.isOpen || d.port == 0 {
		return nil
	}
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	listener, err := config.Listen(ctx, "tcp", fmt.Sprint(":", d.port))
	if err != nil {
		return fmt.Errorf("cannot listen on TCP port %d, which follows --mesh-port: %w", d.port, inet.Bare(err))
	}
	d.isOpen = true
	workers.Go(func() { d.serve(ctx, listener) })
	return nil
}

func (d *desk) serve(ctx context.Context, listener net.Listener) {
	var conversations sync.WaitGroup
	defer conversations.Wait()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for ctx.Err() == nil {
		conn, err := listener.Accept()
		if err != nil {
			_ = timeout.Sleep(ctx, acceptPause)
			continue
		}
		d.admit(conn)
		conversations.Go(func() { d.converse(ctx, conn) })
	}
}

func (d *desk) admit(conn net.Conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.callers) == maxCallers {
		_ = d.callers[0].Close()
		d.callers = slices.Delete(d.callers, 0, 1)
	}
	d.callers = append(d.callers, conn)
}

func (d *desk) converse(ctx context.Context, conn net.Conn) {
	ctx, end := context.WithTimeout(ctx, callerLimit)
	defer end()
	methods, hasAsked := make(rpc.Mux), false
	readCard.Handle(methods, func(context.Context, rpc.None) (*card, error) { return d.card.Load(), nil })
	// The server runs one call at a time, so hasAsked needs no lock.
	oneCall := func(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error) {
		if hasAsked {
			end()
		}
		hasAsked = true
		return methods.Call(ctx, method, request, limit)
	}
	_ = rpc.Server{Handler: rpc.CallerFunc(oneCall), MaxCalls: 1}.Serve(ctx, conn) // The caller sees any failure.
	d.mu.Lock()
	defer d.mu.Unlock()
	d.callers = slices.DeleteFunc(d.callers, func(c net.Conn) bool { return c == conn })
}
