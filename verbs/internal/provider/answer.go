package provider

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// An Answer sees to it that a connection request is accepted or rejected once. The caller that gets
// nil from either method has the request to itself. After an error it is still to be answered, unless
// that is [ErrAnswered].
type Answer struct {
	mu    sync.Mutex
	given bool
}

// Accept reserves the request for a QP, and has claim reserve the QP. isOwnQP says that the QP is
// on the request's device, and badParams is the result of checking the parameters.
func (a *Answer) Accept(isOwnQP bool, badParams error, claim func() error) error {
	return a.give(func() error {
		switch {
		case !isOwnQP:
			return ErrForeignQP
		case badParams != nil:
			return badParams
		}
		return claim()
	})
}

// Reject reserves the request for a rejection, which may have at most maxData bytes of private data.
func (a *Answer) Reject(privateData []byte, maxData int) error {
	return a.give(func() error { return CheckPrivateData(privateData, maxData) })
}

func (a *Answer) give(check func() error) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.given {
		return ErrAnswered
	}
	err := check()
	a.given = err == nil
	return err
}

// Stalled adds to a timeout which step of a handshake it came in. It returns any other error as it is.
func Stalled(err error, step string) error {
	if errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("%w; %s", err, step)
	}
	return err
}
