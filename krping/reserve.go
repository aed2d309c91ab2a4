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
		if err := e.memory.reserve((&benchmark{endpoint: e}).layout().total); err != nil && i > 0 {
			return fmt.Errorf("cannot do qps=%d: there is room for the buffers of only %d of them: %w", len(g.endpoints), i, err)
		} else if err != nil {
			return fmt.Errorf("cannot allocate the buffers: %w", err)
		}
	}
	return nil
}

// A layout divides a benchmark's memory. The buffer that is offered to the peer comes first, and this end's own buffer ends it.
type layout struct{ offered, ownAt, total int }

func (b *benchmark) layout() layout {
	c := b.config
	count, stride := b.slots()
	offered := (count-1)*stride + c.size
	own := offered
	if c.kind() == Bandwidth && c.validate {
		own += offered // The Writes are read back into the second half.
	} else if c.kind() == Bandwidth {
		own++ // The Read that confirms arrival needs one byte.
	}
	ownAt := roundUp(offered, os.Getpagesize())
	return layout{offered: offered, ownAt: ownAt, total: ownAt + own}
}
