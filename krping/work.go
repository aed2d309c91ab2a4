package krping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/pingstep"
	"github.com/krpingd/krpingd/verbs"
)

// pingDepth is the most work that a ping posts at once.
const pingDepth = 4

// A workQueue is a QP with its CQ, and the work that is in flight on them. Its arrays are reused, so
// that a ping allocates nothing.
type workQueue struct {
	qp  verbs.QP
	cq  verbs.CQ
	log *logger
	// watch bounds every wait, from the connection on.
	watch   harness.Watch
	sampler sampler

	requests [pingDepth]verbs.SendRequest
	lists    [pingDepth][1]verbs.SGE
	queued   int
	// outstanding counts the signalled work that has been queued and has not completed.
	outstanding int

	poll       bool
	idleYields int
	// sawFlush says that the test ended on a flush, which the trace shows after the
	// disconnect that caused it.
	sawFlush bool
	// receivesEnded says that no message can come any more.
	receivesEnded bool
}

// workID has the opcode and a number, since a completion need have neither the opcode nor the length.
func workID(op verbs.Opcode, number int) uint64 { return uint64(number)<<8 | uint64(op) }

func splitWorkID(id uint64) (op verbs.Opcode, number int) { return verbs.Opcode(id), int(id >> 8) }

func (w *workQueue) open(device verbs.Device, pd verbs.PD, sendDepth, cqDepth int) error {
	cq, err := device.CreateCQ(cqDepth)
	if err != nil {
		return fmt.Errorf("cannot create a CQ: %w", err)
	}
	w.cq = cq
	w.log.trace("created cq " + pointer(cq))
	qp, err := device.CreateQP(verbs.QPConfig{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: sendDepth, RecvDepth: maxReceives})
	if err != nil {
		return fmt.Errorf("cannot create a QP: %w", err)
	}
	w.qp = qp
	w.log.trace("created qp " + pointer(qp))
	return nil
}

func (w *workQueue) close() (err error) {
	if w.qp != nil {
		err = w.qp.Close()
	}
	if w.cq != nil {
		err = cmp.Or(err, w.cq.Close())
	}
	w.qp, w.cq = nil, nil
	return err
}

// queue adds work to the next post.
func (w *workQueue) queue(request verbs.SendRequest, local verbs.SGE) {
	request.ID = workID(request.Op, len(local.Bytes))
	if local.Bytes != nil {
		w.lists[w.queued][0] = local
		request.Local = w.lists[w.queued][:]
	}
	if request.Flags&verbs.Unsignaled == 0 {
		w.outstanding++
	}
	w.requests[w.queued] = request
	w.queued++
}

// post posts what has been queued, for which the peer then owes an answer.
func (w *workQueue) post() error {
	w.watch.Arm()
	requests := w.requests[:w.queued]
	w.queued = 0
	return w.postList(requests)
}

// postList is for a test that builds and counts its own requests.
func (w *workQueue) postList(requests []verbs.SendRequest) error {
	start := w.sampler.now()
	_, err := w.qp.PostSend(requests)
	w.sampler.add(&w.sampler.posting, start)
	return w.postError(err)
}

func (w *workQueue) postError(err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(w.qp.Err(), errno.Errorf(unix.EPROTO, "cannot post work: %w", err))
}

// next waits for at least one completion.
func (w *workQueue) next(out []verbs.Completion) (int, error) {
	s := &w.sampler
	start := s.now()
	defer s.add(&s.waiting, start)
	if !w.poll {
		defer s.add(&s.lastPoll, start)
		return w.cq.Wait(w.watch.Context, out)
	}
	for spins := 1; ; spins++ {
		start := s.now()
		if n, err := w.cq.Poll(out); n > 0 || err != nil {
			s.add(&s.lastPoll, start)
			return n, err
		}
		if w.watch.Err() != nil {
			return 0, context.Cause(w.watch)
		}
		if spins >= 256<<w.idleYields {
			w.yield()
			spins = 0
		}
	}
}

// yield is for another end that is a goroutine, and needs this core. It also wakes a thread, which
// disturbs the measurement, so it is done less often while nobody takes the offer.
func (w *workQueue) yield() {
	start := time.Now()
	runtime.Gosched()
	if time.Since(start) < 50*time.Microsecond {
		w.idleYields = min(w.idleYields+1, 4)
	} else {
		w.idleYields = 0
	}
}

// completionError returns why the connection ended. The completion may be a mere flush, so the QP
// has the cause.
func (w *workQueue) completionError(c *verbs.Completion) error {
	op, _ := splitWorkID(c.ID)
	w.sawFlush, w.receivesEnded = c.Status == verbs.Flushed, w.receivesEnded || op == verbs.OpRecv
	cause := cmp.Or(w.qp.Err(), errno.New(unix.EPROTO, "the QP gives no cause"))
	if w.sawFlush {
		return cause
	}
	if errors.Is(cause, unix.ECONNRESET) { // the peer left because of this failure
		cause = errno.Wrap(unix.EPROTO, cause)
	}
	return &pingstep.CompletionError{Op: op, Status: c.Status, Err: fmt.Errorf("the %v completed with status %d, %v: %w", op, c.Status, c.Status, cause)}
}

// traceRest follows the disconnect. Only the trace cares for the completions that are left.
func (w *workQueue) traceRest() {
	if w.sawFlush {
		w.log.trace("cq flushed")
	}
	var rest [2 * pingDepth]verbs.Completion
	n, _ := w.cq.Poll(rest[:])
	sawReceive := w.receivesEnded
	for i := range n {
		if op, _ := splitWorkID(rest[i].ID); op == verbs.OpRecv {
			if sawReceive {
				continue // the module has only one
			}
			sawReceive = true
		}
		w.log.traceCompletion(&rest[i])
	}
}

// peerEnded reports whether err is the peer's closing or terminating the connection.
func peerEnded(err error) bool { return errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPROTO) }
