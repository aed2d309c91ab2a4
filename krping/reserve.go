package krping

import (
	"fmt"
	"os"
)

// A benchmark opens its buffers after it has connected, when a server can no longer tell its client why it gives up.
// So a server that has the client's hello allocates that memory before it accepts.

// reserveBuffers allocates the memory of every connection's benchmark.
func (g *group) reserveBuffers(peer peerKind) error {
	for i, e := range g.endpoints {
		if kind := e.config.kind(); peer == foreignPeer || kind == Ping || kind == FastRegLoop {
			return nil
		}
		e.messages.peer = peer
		if err := e.memory.reserve((&benchmark{endpoint: e}).memorySize()); err != nil && i > 0 {
			return fmt.Errorf("cannot do qps=%d: there is room for the buffers of %d: %w", len(g.endpoints), i, err)
		} else if err != nil {
			return fmt.Errorf("cannot allocate the buffers: %w", err)
		}
	}
	return nil
}

// memorySize is the number of bytes that [benchmark.openBuffers] allocates.
func (b *benchmark) memorySize() int {
	c := b.config
	count, stride := b.slots()
	offered := (count-1)*stride + c.size
	total := roundUp(offered, os.Getpagesize()) + offered
	switch {
	case c.kind() != Bandwidth:
		return total
	case c.validate:
		return total + offered
	}
	return total + 1
}
