package krping

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/loop"
	"github.com/krpingd/krpingd/verbs"
)

const (
	// pingDepth is the most work that a ping posts at once.
	pingDepth = 4
	// otherSends is the room beside a test's own work: for a probe, a stop request and the answer to a warm-up.
	otherSends = 3
)

// A workQueue is a QP with its CQ, and the work that is in flight on them. Its arrays are reused, so
// that a ping allocates nothing.
type workQueue struct {
	qp  verbs.QP
	cq  verbs.CQ
	log *logger
	// watch bounds every wait, from the connection on.
	watch harness.Watch

	requests [pingDepth]verbs.SendRequest
	lists    [pingDepth][1]verbs.SGE
	queued   int
	// outstanding counts the signalled work that has been queued and has not completed.
	outstanding int

	poll    bool
	yielder loop.Yielder
	// sawFlush says that the test ended on a flush, which the trace shows after the
	// disconnect that caused it.
	sawFlush bool
	// receivesEnded says that no message can come any more.
	receivesEnded bool
}

// workID has the opcode and a number, since a completion need have neither the opcode nor the length.
func workID(op verbs.Opcode, number int) uint64 { return uint64(number)<<8 | uint64(op) }

func splitWorkID(id uint64) (op verbs.Opcode, number int) { return verbs.Opcode(id), int(id >> 8) }

func (w *workQueue) open(device verbs.Device, config verbs.QPConfig, cqDepth int) error {
	cq, err := device.CreateCQ(cqDepth)
	if err != nil {
		return fmt.Errorf("cannot create a CQ: %w", err)
	}
	w.cq = cq
	w.log.trace("created cq " + pointer(cq))
	config.SendCQ, config.RecvCQ = cq, cq
	qp, err := device.CreateQP(config)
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
	_, err := w.qp.PostSend(requests)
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
	if !w.poll {
		return w.cq.Wait(w.watch.Context, out)
	}
	for w.yielder.Reset(); ; w.yielder.Idle() {
		if n, err := w.cq.Poll(out); n > 0 || err != nil {
			return n, err
		}
		if w.watch.Err() != nil {
			return 0, context.Cause(w.watch)
		}
	}
}

// profiledOps is how many operations the module's cycle counts cover.
const profiledOps = 1000

// newLoop readies requests to be repeated. The caller must close the loop.
func (w *workQueue) newLoop(config loop.Config) (loop.Loop, error) {
	config.CQ, config.Spin = w.cq, w.poll
	l, err := loop.New(w.qp, config)
	return l, w.postError(err)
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
	return &CompletionError{Op: op, Status: c.Status,
		Err: fmt.Errorf("the %v completed with status %d, %v: %w", op, c.Status, c.Status, cause)}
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
