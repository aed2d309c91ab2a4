package iwarp

import (
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// A violation is a fault found on receipt: what this end reports, and what it tells the peer.
type violation struct {
	err     error
	message wire.Terminate
}

func badCRC() *violation {
	return &violation{
		err:     errno.Tag(errno.New(unix.EPROTO, "an FPDU from the peer has a bad CRC"), verbs.ErrBadCRC),
		message: wire.Terminate{Cause: wire.CauseBadCRC},
	}
}

func malformed(cause wire.Cause, header []byte) *violation {
	return &violation{
		err:     errno.Errorf(unix.EPROTO, "the peer sent a bad DDP header: %v, bytes % x", cause, header),
		message: wire.Terminate{Cause: cause},
	}
}

// violate blames the FPDU in hand.
func (q *qp) violate(cause wire.Cause, text string) *violation {
	return &violation{
		err:     errno.New(unix.EPROTO, text),
		message: wire.Terminate{Cause: cause, HasLength: true, HasHeader: true, Echo: q.rx.header.Append(nil)},
	}
}
