package provider

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// Usage counts what depends on an object, so that Close can refuse while anything does.
type Usage struct {
	mu     sync.Mutex
	users  int
	closed bool
}

// Acquire adds a user. object names the thing in an error.
func (u *Usage) Acquire(object string) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.closed {
		return ErrClosed(object)
	}
	u.users++
	return nil
}

// Release undoes Acquire.
func (u *Usage) Release() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.users--
}

// Close succeeds once, when there is no user.
func (u *Usage) Close(object string) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case u.closed:
		return ErrClosed(object)
	case u.users > 0:
		return errno.Errorf(unix.EBUSY, "the %s is still in use", object)
	}
	u.closed = true
	return nil
}

// ErrClosed is the error for any use of a closed object.
func ErrClosed(object string) error {
	return errno.Errorf(unix.EINVAL, "the %s is closed", object)
}

// AcquireAll acquires every object, or none.
func AcquireAll(objects []*Usage) error {
	for i, object := range objects {
		if err := object.Acquire("PD, CQ or SRQ"); err != nil {
			ReleaseAll(objects[:i])
			return err
		}
	}
	return nil
}

// ReleaseAll undoes AcquireAll.
func ReleaseAll(objects []*Usage) {
	for _, object := range objects {
		object.Release()
	}
}
