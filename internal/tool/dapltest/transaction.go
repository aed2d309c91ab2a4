package dapltest

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// A transaction is one end of a transaction test: threads that each run the OPs on their endpoints.
type transaction struct {
	testEnv
	workers []*thread
	// tally is one iteration of one thread.
	tally stats.Work
	// finished counts the iterations of all threads.
	finished atomic.Uint64

	// The client answers the start sync once every thread has had its own.
	unsynced  atomic.Int32
	allSynced chan struct{}
}

// An endpoint is a connection with a buffer for each OP.
type endpoint struct {
	*connection
	// messages has the key tables and the syncs.
	messages dapl.Buffer
	steps    []step
}

type step struct {
	dapl.Buffer
	local []kdapl.Segment
	// target is the peer's buffer, for an RDMA operation that this end starts.
	target kdapl.RemoteSegment
}

// Where the messages are in their buffer.
const (
	keysOut     = 0
	keysIn      = keysOut + keyTableLen
	syncOut     = keysIn + keyTableLen
	syncIn      = syncOut + syncLen
	messagesLen = syncIn + syncLen
)

func newTransaction(e testEnv) (dataTest, error) {
	t := &transaction{testEnv: e, allSynced: make(chan struct{})}
	t.unsynced.Store(int32(e.threads))
	attr := &kdapl.EPAttr{RecvDTOs: 2 + len(e.ops), RequestDTOs: 4, Segments: 1}
	for _, o := range e.ops {
		t.tally.Counters.Add(e.counters(o), uint64(e.endpoints))
		t.tally.Payload += uint64(e.endpoints) * uint64(o.length())
		attr.Segments = max(attr.Segments, min(o.segments, e.info.MaxSegments))
	}
	for i := range e.threads {
		pz, err := e.scope.CreatePZ(e.ia)
		if err != nil {
			return nil, err
		}
		worker := &thread{transaction: t, firstIndex: i * e.endpoints}
		for range e.endpoints {
			ep, err := t.createEndpoint(pz, attr)
			if err != nil {
				return nil, err
			}
			worker.eps = append(worker.eps, ep)
		}
		t.workers = append(t.workers, worker)
	}
	return t, nil
}

// counters is the work that this end posts for an OP.
func (e testEnv) counters(o op) stats.Counters {
	length := uint64(o.length())
	switch starts := o.byServer == e.isServer; {
	case o.transfer == sendRecv && starts:
		return stats.Counters{SendBytes: length, SendMsgs: 1}
	case o.transfer == sendRecv:
		return stats.Counters{RecvBytes: length, RecvMsgs: 1}
	case o.transfer == rdmaWrite && starts:
		return stats.Counters{WriteBytes: length, WriteMsgs: 1}
	case starts:
		return stats.Counters{ReadBytes: length, ReadMsgs: 1}
	}
	return stats.Counters{}
}

// createEndpoint makes the memory first, so that it is freed after the EP that may be using it.
func (t *transaction) createEndpoint(pz *kdapl.PZ, attr *kdapl.EPAttr) (ep *endpoint, err error) {
	ep = new(endpoint)
	if ep.messages, err = t.scope.CreateBuffer(pz, messagesLen, kdapl.LocalRead|kdapl.LocalWrite); err != nil {
		return nil, err
	}
	for _, o := range t.ops {
		buffer, err := t.scope.CreateBuffer(pz, o.length(), t.privileges(o))
		if err != nil {
			return nil, err
		}
		ep.steps = append(ep.steps, step{Buffer: buffer, local: buffer.Segments(0, o.size, o.segments)})
	}
	if ep.connection, err = t.createConnection(pz, attr); err != nil {
		return nil, err
	}
	return ep, cmp.Or(ep.PostEarly(ep.messages.Segments(keysIn, keyTableLen, 1)), ep.PostEarly(ep.messages.Segments(syncIn, syncLen, 1)))
}

func (t *transaction) allConnections() (all []*connection) {
	for _, worker := range t.workers {
		for _, ep := range worker.eps {
			all = append(all, ep.connection)
		}
	}
	return all
}

func (t *transaction) listen(first int) (int, error) { return t.listenAll(t.allConnections(), first) }

// abort ends every connection before any is freed, so that they wait for a silent peer side by side.
func (t *transaction) abort() {
	for _, c := range t.allConnections() {
		_ = c.EP.Disconnect(kdapl.Abrupt) // one that never connected refuses
	}
}

// run ends every thread as soon as one fails, and returns that one's error.
func (t *transaction) run(w dapl.Watch, peer peer) error {
	ctx, fail := context.WithCancelCause(w.Context)
	defer fail(nil)
	var running sync.WaitGroup
	for _, worker := range t.workers {
		worker.Watch = t.Watch(ctx, t.scope)
		running.Go(func() {
			if err := errno.Catch(func() error { return worker.run(peer) }); err != nil {
				fail(err)
			}
		})
	}
	running.Wait()
	t.Meter.StopClock()
	if err := context.Cause(ctx); err != nil {
		defer t.abort()
		return t.explain(w, err)
	}
	if !t.isServer {
		t.report(slices.MaxFunc(t.workers, func(a, b *thread) int { return cmp.Compare(a.took, b.took) }).took)
	}
	return nil
}

// explain looks for the reason why the peer has left. It ends all connections when one breaks, and
// a thread may have seen one of the others end first.
func (t *transaction) explain(ctx context.Context, err error) error {
	if errno.Of(err) != unix.ECONNRESET || t.connections() == 1 {
		return err
	}
	const grace = 250 * time.Millisecond // for the ends that are still on their way
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	for _, c := range t.allConnections() {
		event, late := c.Conn.Next(ctx)
		if late != nil {
			event, _ = c.Conn.EVD.Dequeue()
		}
		if errno.Of(event.Err) == unix.EPROTO {
			return fmt.Errorf("on the data connection at port %d: %w", c.port, event.Err)
		}
	}
	return err
}

// countIteration counts an iteration of the test for each round of its threads.
func (t *transaction) countIteration(took time.Duration) {
	tally := t.tally
	if t.finished.Add(1)%uint64(t.threads) == 0 {
		tally.Iterations = 1
	}
	if !t.isServer {
		tally.Took = took
	}
	t.Meter.Add(tally)
}

// report gives the client's Sends and receives, and the RDMA operations of both ends.
func (t *transaction) report(took time.Duration) {
	var sent, received, read, written float64
	rounds := float64(t.iterations) * float64(t.connections())
	for _, o := range t.ops {
		row := [...]*float64{rdmaRead: &read, rdmaWrite: &written, sendRecv: &sent}[o.transfer]
		if o.transfer == sendRecv && o.byServer {
			row = &received
		}
		*row += rounds * float64(o.length()) / 1e6
	}
	seconds := took.Seconds()
	rate := func(megabytes float64) string {
		return fmt.Sprintf("%10.2f MB - %10.2f MB/Sec", megabytes, megabytes/seconds)
	}
	t.Printf(`----- Stats ---- : %d threads, %d EPs
Total WQE        : %10.2f WQE/Sec
Total Time       : %10.2f sec
Total Send       : %s
Total Recv       : %s
Total RDMA Read  : %s
Total RDMA Write : %s`,
		t.threads, t.endpoints, rounds*float64(len(t.ops))/seconds, seconds, rate(sent), rate(received), rate(read), rate(written))
}
