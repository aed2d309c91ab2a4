package perftest

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

// A failedWork is the error of a completion that has failed.
type failedWork struct {
	error
	status verbs.Status
}

func (f *failedWork) Unwrap() error { return f.error }

func (m *measurement) completionError(l *lane, c verbs.Completion) error {
	err := cmp.Or(l.qp.Err(), errno.New(unix.EPROTO, c.Status.String()))
	if c.Status == verbs.Flushed {
		return err
	}
	cure := map[verbs.Status]string{
		verbs.RemoteAccessError:    "; the peer's buffer may be smaller than -s",
		verbs.RemoteInvalidRequest: "; the peer's receives may be smaller than -s, or it runs another test",
		verbs.LocalLengthError:     "; the peer's -s is larger",
		verbs.RetriesExceeded:      m.cureForSilence(),
	}[c.Status]
	return &failedWork{fmt.Errorf("%w%s", err, cure), c.Status}
}

// cureForSilence is for RDMA that gets no answer while the side channel is up.
func (m *measurement) cureForSilence() string {
	own, theirs := m.lanes[0].own.GID.Unmap(), m.lanes[0].theirs.GID.Unmap()
	switch {
	case m.side.latest().end != nil || m.info.Transport == verbs.IWARP:
		return ""
	case m.delivered.Load()+m.received.Load() > 0:
		return "; the path has failed in mid-test, or the peer has hung"
	case m.info.Transport == verbs.InfiniBand:
		return "; check that both ports are on one fabric (-d, -i), and in one partition"
	case m.size > m.pathMTU/2:
		return fmt.Sprintf("; check that UDP port 4791 is open between GIDs %v and %v (-d, -x), and try -m 512 in case the path drops large packets", own, theirs)
	}
	return fmt.Sprintf("; check that UDP port 4791 is open between GIDs %v and %v (-d, -x)", own, theirs)
}

// laneFailure is why a QP has ended, unless that may only be the peer's leaving.
func (t *test) laneFailure() error {
	for _, l := range t.lanes {
		if l.qp == nil {
			break
		}
		if err := l.qp.Err(); errors.Is(err, unix.EPROTO) || errors.Is(err, unix.ENETDOWN) || errors.Is(err, unix.ENODEV) {
			return err
		}
	}
	return nil
}

// explain gives a failure its likeliest cause, and prints the lines of perftest's that scripts look for.
func (t *test) explain(err error) error {
	if work, is := errors.AsType[*failedWork](err); is {
		t.session.Warn(" Completion with error at " + t.role())
		t.session.Warn(fmt.Sprintf(" Failed status %d: %v", work.status, work.status))
	}
	if left := t.side.latest().end; errors.Is(err, unix.ECONNRESET) {
		if own := t.laneFailure(); own != nil {
			err = own
		} else if errors.Is(err, verbs.ErrPeerDisconnected) && left != nil && !errors.Is(left, errPeerLeft) {
			err = left
		}
	}
	code, isOld := errno.Of(err), t.peer.version != 0 && t.peer.version < wire.WithParameters
	if isOld && (code == unix.EPROTO || code == unix.ECONNRESET || code == unix.ETIMEDOUT) {
		return fmt.Errorf("%w; perftest %v does not compare flags, so check that both ends run %s with the same", err, t.peer.version, t.name)
	}
	return err
}
