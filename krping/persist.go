package krping

import (
	"cmp"
	"errors"

	"github.com/krpingd/krpingd/verbs"
)

// servePersistent serves clients until it is stopped.
func (r *run) servePersistent(listener verbs.Listener) error {
	r.progress.meter.StartClock()
	defer r.progress.meter.StopClock()

	request, err := r.awaitClient(listener)
	for err == nil {
		child := r.newChild(request)
		r.progress.clients.Go(r.stop, func() error { return r.serveChild(child) })
		request, err = listener.Next(r.stop)
	}
	_ = listener.Close()
	return r.progress.clients.Wait(r.stop, err)
}

// newChild returns the test for one client.
func (r *run) newChild(request verbs.Request) *Test {
	c := *r.config
	c.Name, c.Background, c.persist, c.trace, c.warnings = "", false, false, nil, nil
	child := newTest(c)
	child.request, child.serverFaults = request, r.faults
	return child
}

// serveChild runs the test for one client, and adds its figures to the server's.
func (r *run) serveChild(child *Test) (err error) {
	if r.env.RunClient != nil {
		err = r.env.RunClient(r.stop, child)
	} else {
		env := r.env
		env.Ready = nil
		err = child.Run(r.stop, env)
	}
	if !child.begun.Swap(true) {
		err = reject(child.request, cmp.Or(err, errors.New("the server did not run the test")))
	}
	r.progress.meter.AddTest(child.progress.meter.Figures())
	return err
}
