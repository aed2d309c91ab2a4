package kdapl

import (
	"testing"

	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestRepeat(t *testing.T) { repeats(newRig(t)) }

func repeats(r *rig) {
	a, b := r.pair()
	source, target, back := r.memory("repeated"), r.blank(8), r.blank(8)
	write := Repetition{Op: OpWrite, Local: all(source), Remote: remoteOf(target)}
	run := func(repetition Repetition) (done, timed int) {
		event := must(a.Repeat(r.ctx, repetition, func(now *loop.Progress) int {
			done, timed = int(now.Done), timed+len(now.Times)
			return 100
		}))
		testenv.Equal(r, "the status", event.Status, DTOSuccess)
		return done, timed
	}

	streamed := write
	streamed.Depth = 4
	done, timed := run(streamed)
	testenv.Equal(r, "the Writes of a stream, and the timed", [2]int{done, timed}, [2]int{100, 0})
	write.Probe = all(back)
	done, timed = run(write)
	testenv.Equal(r, "the single Writes, and the timed", [2]int{done, timed}, [2]int{100, 100})
	testenv.Equal(r, "what the probe read", string(back.Bytes()), "repeated")
	r.empty(a.RequestEVD)

	once := func(*loop.Progress) int { return 1 }
	r.gives(0x80060000, errorOf(a.Repeat(r.ctx, Repetition{Op: OpSend}, once)), "only an RDMA Read or Write")
	r.must(b.Disconnect(Abrupt))
	r.expect(a.ConnectEVD, ConnectionDisconnected)
	if event, err := a.Repeat(r.ctx, write, once); err == nil && event.Status == DTOSuccess {
		r.Fatal("a Write to a peer that has gone succeeded")
	}
}
