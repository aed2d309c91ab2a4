package guard

import (
	"math"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestALargeBufferLeavesNoGarbage(t *testing.T) {
	const size = 16 << 20
	g := New(size, 0)
	d := deviceOf(g, new(recorder))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range 10 {
		b := must(d.Alloc(size))
		testenv.Equal(t, "the last byte of a new buffer", b.Bytes()[size-1], 0)
		b.Bytes()[size-1] = 1
		testenv.Must(t, b.Close())
		testenv.Fails(t, b.Close(), unix.EINVAL, "closed")
	}
	runtime.ReadMemStats(&after)
	if garbage := after.TotalAlloc - before.TotalAlloc; garbage > 1<<20 {
		t.Errorf("the buffers left %d bytes on the heap", garbage)
	}
}

func TestAClosedBufferStaysMappedAndCountedWhileAQPIsOpen(t *testing.T) {
	g := New(1<<30, 0)
	d := deviceOf(g, new(recorder))
	first, second, b := must(d.CreateQP(configOn(d))), must(d.CreateQP(configOn(d))), must(d.Alloc(largeBuffer))
	bytes := b.Bytes()
	bytes[0] = 7
	testenv.Must(t, b.Close())
	testenv.Must(t, first.Close())
	_ = first.Close() // which must not count as the second QP
	testenv.Equal(t, "the byte that a QP may still send", bytes[0], 7)
	testenv.Equal(t, "the bytes in use", g.memory.used.Load(), int64(largeBuffer+qpCost(d.Info(), configOn(d))))
	testenv.Must(t, second.Close())
	testenv.Equal(t, "the bytes in use at the end", g.memory.used.Load(), 0)
}

func TestABufferThatTheKernelRefusesIsAnError(t *testing.T) {
	g := New(math.MaxInt64, 0)
	testenv.Fails(t, errorOf(deviceOf(g, new(recorder)).Alloc(math.MaxInt)), unix.ENOMEM, "the system refused")
	testenv.Equal(t, "the bytes in use", g.memory.used.Load(), 0)
}

func TestListenersAndConnectionsCountAsMemory(t *testing.T) {
	g := New(listenerCost, 2)
	d := deviceOf(g, new(recorder))
	testenv.CloseLater(t, must(d.Listen(anyPort)))
	testenv.Fails(t, errorOf(d.Listen(anyPort)), unix.EAGAIN, "--max-memory")
	testenv.Equal(t, "the listeners in use", g.listeners.used.Load(), 1)

	stream := verbs.QPConfig{SendDepth: 64, RecvDepth: 2}
	if cost := qpCost(d.Info(), stream); cost < 500<<10 {
		t.Errorf("a stream on iwarp0 counts as %d bytes, which leaves out the buffers of its socket", cost)
	}
}
