package dapltest

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/tool/dapl"
)

// A thread posts each step of the protocol on all its endpoints, and then collects the completions.
type thread struct {
	*transaction
	dapl.Watch
	eps []*endpoint
	// firstIndex is that of its first endpoint among the test's.
	firstIndex int
	took       time.Duration
}

func (t *thread) run(peer peer) error {
	for i, ep := range t.eps {
		if err := t.establish(t.Watch, ep.connection, peer, t.firstIndex+i, transactionGreeting); err != nil {
			return harness.During(fmt.Sprintf("making the data connection at port %d", ep.port), err)
		}
		if err := t.exchangeKeys(ep, peer); err != nil {
			return harness.During("exchanging keys", err)
		}
	}
	for k, o := range t.ops {
		if o.transfer == sendRecv && !t.starts(o) {
			if err := t.each(func(ep *endpoint) error { return ep.EP.PostRecv(ep.steps[k].local, 0) }); err != nil {
				return err
			}
		}
	}
	t.fill(0)
	if err := t.sync(t.awaitOtherThreads); err != nil {
		return harness.During("in the start sync", err)
	}

	t.Meter.StartClock()
	start := time.Now()
	for i := range t.iterations {
		if err := t.iterate(i); err != nil {
			return err
		}
	}
	if err := t.sync(nil); err != nil {
		return harness.During("in the end sync", err)
	}
	// The server starts the end sync without waiting for the client's Writes and Sends, so these may still be on their way.
	if !t.isServer {
		if err := t.AwaitDelivery(t.Context); err != nil {
			return harness.During("waiting for the last data to arrive", err)
		}
	}
	t.took = time.Since(start)
	return t.each(func(ep *endpoint) error { return ep.Disconnect(t.Watch) })
}

func (t *thread) starts(o op) bool { return o.byServer == t.isServer }

func (t *thread) each(act func(*endpoint) error) error {
	for _, ep := range t.eps {
		if err := act(ep); err != nil {
			return err
		}
	}
	return nil
}

// exchangeKeys has the client send its table first. The target of an RDMA operation fills its entry.
func (t *thread) exchangeKeys(ep *endpoint, peer peer) error {
	for k, o := range t.ops {
		if o.transfer != sendRecv && !t.starts(o) {
			encodeKey(ep.messages.Bytes[keysOut+k*keyLen:], ep.steps[k].Remote, peer.littleEndian)
		}
	}
	turns := []func() error{
		func() error { return ep.Send(t.Watch, ep.messages.Segments(keysOut, keyTableLen, 1)) },
		func() error { return t.Receive(ep.Receives, keyTableLen) },
	}
	if t.isServer {
		slices.Reverse(turns)
	}
	for _, turn := range turns {
		if err := turn(); err != nil {
			return err
		}
	}
	for k, o := range t.ops {
		ep.steps[k].target = decodeKey(ep.messages.Bytes[keysIn+k*keyLen:], o.length())
	}
	return nil
}

// sync is a message from the server, and the client's answer. beforeAnswer is nil at the end of the test.
func (t *thread) sync(beforeAnswer func() error) error {
	receive := func(ep *endpoint) error { return t.Receive(ep.Receives, syncLen) }
	send := func(ep *endpoint) error {
		err := ep.Send(t.Watch, ep.messages.Segments(syncOut, syncLen, 1))
		if beforeAnswer != nil {
			return err
		}
		// The peer may disconnect before it has acknowledged the last message. The server still needs the client's answer to pass.
		return ep.IgnorePeerClose(err)
	}
	if t.isServer {
		if err := t.each(send); err != nil {
			return err
		}
		return t.each(receive)
	}
	if err := t.each(receive); err != nil {
		return err
	}
	if beforeAnswer != nil {
		if err := beforeAnswer(); err != nil {
			return err
		}
	}
	return t.each(send)
}

// awaitOtherThreads needs no timeout, since each of them has its own.
func (t *thread) awaitOtherThreads() error {
	if t.unsynced.Add(-1) == 0 {
		close(t.allSynced)
	}
	select {
	case <-t.allSynced:
		return nil
	case <-t.Done():
		return context.Cause(t.Context)
	}
}

func (t *thread) iterate(i int) error {
	start, last := time.Now(), i == t.iterations-1
	if last {
		if err := t.each(func(ep *endpoint) error { return ep.EP.PostRecv(ep.messages.Segments(syncIn, syncLen, 1), 0) }); err != nil {
			return err
		}
	}
	// The client checks after the first added OP, and the server after the second.
	checkAfter := len(t.ops) - 3
	if t.isServer {
		checkAfter++
	}
	t.Before(i)
	for k, o := range t.ops {
		if err := t.perform(k, last); err != nil {
			return fmt.Errorf("iteration %d, OP %d (%v): %w", i, k, o, err)
		}
		if t.validate && k == checkAfter {
			if err := t.verify(i); err != nil {
				return err
			}
			t.fill(i + 1)
		}
	}
	t.countIteration(time.Since(start))
	return nil
}

// perform does this end's part of an OP. The target of an RDMA operation has none.
func (t *thread) perform(k int, last bool) error {
	o := t.ops[k]
	complete := func(ep *endpoint) error { return t.Complete(ep.Requests) }
	switch {
	case t.starts(o):
		err := t.each(func(ep *endpoint) error { return post(ep.EP, o.transfer, ep.steps[k].local, ep.steps[k].target, 0) })
		if err != nil || o.paired {
			return err
		}
		return t.each(complete)
	case o.transfer != sendRecv:
		return nil
	}
	return t.each(func(ep *endpoint) (err error) {
		if o.paired {
			err = complete(ep)
		}
		if err == nil {
			err = t.Receive(ep.Receives, o.length())
		}
		if err != nil || last {
			return err
		}
		return ep.EP.PostRecv(ep.steps[k].local, 0)
	})
}

// validatedOps is the user's, under -V.
func (t *thread) validatedOps() []op {
	if !t.validate {
		return nil
	}
	return t.ops[:len(t.ops)-3]
}

// isSource reports whether the data of an OP comes from this end.
func (t *thread) isSource(o op) bool { return t.starts(o) != (o.transfer == rdmaRead) }

func pattern(iteration int) byte { return byte(iteration + 1) }

func (t *thread) fill(iteration int) {
	for k, o := range t.validatedOps() {
		for _, ep := range t.eps {
			if t.isSource(o) {
				harness.Fill(ep.steps[k].Bytes, pattern(iteration))
			}
		}
	}
}

func (t *thread) verify(iteration int) error {
	want := pattern(iteration)
	for k, o := range t.validatedOps() {
		for _, ep := range t.eps {
			data := ep.steps[k].Bytes
			if t.isSource(o) {
				continue
			}
			t.Arrived(iteration, data)
			if bytes.Count(data, []byte{want}) == len(data) {
				continue
			}
			at := slices.IndexFunc(data, func(b byte) bool { return b != want })
			t.Printf("Test[%x]: Validation Error :: %d\nTest[%[1]x]: Expected %[3]x Got %x", ep.port, k, want, data[at])
			where := fmt.Sprintf("iteration %d, OP %d (%v), port %d", iteration, k, o, ep.port)
			return fmt.Errorf("%w%s", harness.MismatchAt(where, data, at, func(int) byte { return want }), knownFault(o))
		}
	}
	return nil
}

func knownFault(o op) string {
	if o.transfer == rdmaRead && o.segments > 1 && o.size%256 != 0 {
		return "; the real dapltest leaves gaps between segments whose size is not a multiple of 256"
	}
	return ""
}
