package kdapl

import (
	"context"

	"github.com/krpingd/krpingd/verbs"
)

// AwaitByte spins until an RDMA Write of the peer has made the byte at offset equal want. Unlike a
// loop that reads the byte, it is no data race, and it ends with ctx or the connection.
func (ep *EP) AwaitByte(ctx context.Context, lmr *LMR, offset int, want byte) error {
	if err := checkLive(ep); err != nil {
		return err
	}
	if !ep.ia.owns(lmr) {
		return kindLMR.errStale()
	}
	if !(Segment{LMR: lmr, Offset: offset, Length: 1}).inBounds() {
		return ErrLength.because("offset %d is outside the LMR", offset)
	}
	ep.mu.Lock()
	p, err := ep.pair, ep.require("wait for a Write", Connected, DisconnectPending, Disconnected)
	ep.mu.Unlock()
	if err != nil {
		return err
	}
	if p == nil {
		return kindEP.errStale()
	}
	switch err := p.qp.AwaitByte(ctx, verbs.ByteWait{At: &lmr.memory.bytes[offset], Want: want}); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return waitError(ctx)
	default:
		return epDisconnected.because("%w", err)
	}
}
