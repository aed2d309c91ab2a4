package guard

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/headroom"
	"github.com/krpingd/krpingd/verbs"
)

// These are estimates of the memory that comes with an object. They include the goroutines, the log and the figures of
// the object's session, so that the limit also bounds a crowd of small tests.
const (
	listenerCost   = 32 << 10
	connectionCost = 64 << 10
)

// qpCost estimates all the memory that a QP needs, apart from the buffers of its test.
func qpCost(device verbs.DeviceInfo, config verbs.QPConfig) int {
	// A software device takes about this much for a request with its completion, and for an SGE.
	const perRequest, perSGE = 160, 32
	cost := connectionCost + (config.SendDepth+config.RecvDepth)*(perRequest+perSGE*max(config.MaxSGEs, 1))
	if isSoftware(device) && device.Transport == verbs.IWARP {
		// While its socket is full, such a QP keeps a buffer for each direction. Only a deep queue keeps a socket full.
		const shallowDepth, perDeeperRequest, bothBuffers = 8, 8 << 10, 448 << 10
		cost += min(max(config.SendDepth-shallowDepth, 0)*perDeeperRequest, bothBuffers)
	}
	return cost
}

func isSoftware(device verbs.DeviceInfo) bool { return device.Provider != "ibverbs" }

// Within makes the guard also refuse memory that the system would not give, whatever its own limit is. It returns g.
func (g *Guard) Within(room *headroom.Headroom) *Guard {
	g.room = room
	return g
}

// TakeMemory counts so many bytes of the heap towards the limit, until the caller gives them back.
func (g *Guard) TakeMemory(size int) (giveBack func(), err error) {
	if g == nil {
		return func() {}, nil
	}
	return g.allocate(size, headroom.OnHeap, func() error { return nil })
}

// allocate calls create if there is room for size bytes, and counts those bytes until the caller gives them back.
func (g *Guard) allocate(size int, place headroom.Place, create func() error) (giveBack func(), err error) {
	giveBack, allocated, err := g.admit(int64(max(size, 0)), place)
	if err != nil {
		return nil, err
	}
	defer allocated()
	if err := create(); err != nil {
		giveBack()
		return nil, err
	}
	return giveBack, nil
}

// admit asks the system first, so that no error suggests --max-memory where a higher value would not help. Its errors
// must fit in the 144 bytes of text with which a RoCE server rejects a client.
func (g *Guard) admit(size int64, place headroom.Place) (giveBack, allocated func(), err error) {
	g.admitting.Lock()
	defer g.admitting.Unlock()
	inUse := g.memory.used.Load()
	if allocated, err = g.room.Admit(size, inUse, place); err != nil {
		return nil, nil, err
	}
	giveBack = g.memory.take(size)
	if giveBack == nil {
		allocated()
		return nil, nil, errno.Errorf(unix.EAGAIN, "%d bytes more would exceed the limit of %d for buffers and queues (--max-memory), "+
			"of which %d are in use", size, g.memory.most, inUse)
	}
	return giveBack, allocated, nil
}
