package harness

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
)

// A Standing is the clients of a server that takes any number of them. Each has a goroutine, so that
// none can hold up or end another. Its zero value has no clients.
type Standing struct {
	running sync.WaitGroup

	mu                      sync.Mutex
	clients                 stats.Clients
	firstFailure, firstStop error
}

// Go runs the test of one client, and counts its verdict. stop is the server's.
func (s *Standing) Go(stop context.Context, test func() error) {
	s.running.Go(func() {
		err := errno.Catch(test)
		s.count(err, context.Cause(stop))
	})
}

func (s *Standing) count(err, stop error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err == nil:
		s.clients.Passed++
	// A client's session can also be stopped alone, and a shutdown may reach it before its server.
	case stop != nil && errors.Is(err, stop), errors.Is(err, unix.ECANCELED), errors.Is(err, unix.ESHUTDOWN):
		s.clients.Stopped++
		if s.firstStop == nil {
			s.firstStop = err
		}
	default:
		s.clients.Failed++
		if s.firstFailure == nil {
			s.firstFailure = err
		}
	}
}

// Clients counts those that have ended.
func (s *Standing) Clients() stats.Clients {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.clients
}

// Wait waits for every client, and returns the server's result. ending is why it takes no more, or nil
// if a client told it to.
func (s *Standing) Wait(stop context.Context, ending error) error {
	s.running.Wait()
	c := s.Clients()
	all := c.Passed + c.Failed + c.Stopped
	switch {
	case c.Failed > 0:
		return fmt.Errorf("%d of %d clients failed. The first: %w", c.Failed, all, s.firstFailure)
	case ending != nil && !errors.Is(ending, context.Cause(stop)):
		return ending
	case c.Stopped > 0:
		return fmt.Errorf("%d of %d clients %w. The first: %w", c.Stopped, all, errCutShort, s.firstStop)
	}
	return nil
}
