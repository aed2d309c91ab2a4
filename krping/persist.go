package krping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs"
)

// Clients counts how the tests of a standing server's clients have ended.
type Clients struct {
	Passed, Failed, Stopped int
}

// servePersistent serves clients, each on a goroutine of its own, until it is stopped.
func (r *run) servePersistent(listener verbs.Listener) error {
	var clients sync.WaitGroup
	var firstFailure error
	var once sync.Once

	r.startClock()
	defer r.stopClock()

	request, err := r.awaitClient(listener)
	for ; err == nil; request, err = listener.Next(r.stop) {
		client := newTest(r.config)
		client.config.persist, client.config.trace, client.request, client.serverFaults = false, nil, request, r.faults
		client.status.Name, client.status.Standing, client.status.Background = "", false, false
		clients.Go(func() {
			if err := r.serveChild(client); err != nil {
				once.Do(func() { firstFailure = err })
			}
		})
	}
	_ = listener.Close()
	clients.Wait()

	if c := r.Status().Clients; c.Failed > 0 {
		return fmt.Errorf("%d of %d clients failed, the first so: %w", c.Failed, c.Passed+c.Failed+c.Stopped, firstFailure)
	}
	if r.stop.Err() != nil {
		return nil
	}
	return err
}

// serveChild adds a client's figures to the server's, and returns its error if it failed.
func (r *run) serveChild(client *Test) (err error) {
	if r.env.RunClient != nil {
		err = r.env.RunClient(r.stop, client)
	} else {
		env := r.env
		env.Ready = nil
		err = client.Run(r.stop, env)
	}
	if !client.begun.Swap(true) {
		err = reject(client.request, cmp.Or(err, errors.New("the server did not run the test")))
	}

	result := client.Status()
	r.packets.Add(result.Transport)
	r.update(func(s *Status) {
		s.Iterations += result.Iterations
		s.PayloadBytes += result.PayloadBytes
		s.Counters.merge(result.Counters)
		switch {
		case err == nil:
			s.Clients.Passed++
		case r.stop.Err() != nil && errors.Is(err, context.Cause(r.stop)) || errors.Is(err, unix.ECANCELED):
			s.Clients.Stopped++
			err = nil
		default:
			s.Clients.Failed++
		}
	})
	return err
}
