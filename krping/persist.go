package krping

import (
	"cmp"
	"errors"

	"github.com/krpingd/krpingd/verbs"
)

// servePersistent serves clients until it is stopped.
func (r *run) servePersistent(l *listening) error {
	r.progress.meter.StartClock()
	defer r.progress.meter.StopClock()

	var joins joinTable
	request, err := l.awaitFirst()
	for ; err == nil; request, err = l.next(r.stop) {
		if joins.hand(request) {
			continue
		}
		join, forget := joins.expect(membershipOf(request))
		child := r.newChild(request, join)
		r.progress.clients.Go(r.stop, func() error {
			defer forget()
			return r.serveChild(child)
		})
	}
	l.close()
	return r.progress.clients.Wait(r.stop, err)
}

// newChild returns the test for one client.
func (r *run) newChild(request verbs.Request, join joiner) *Test {
	c := *r.config
	c.Name, c.Background, c.persist, c.trace, c.warnings = "", false, false, nil, nil
	child := newTest(c)
	child.request, child.join, child.serverFaults = request, join, r.faults
	child.progress.status.Peer = request.Info().Remote
	child.progress.status.preview(c, request.Info().PrivateData)
	return child
}

// preview shows what a client asks for, so that [Env.RunClient] can refuse the test before it takes any memory.
// If the hello does not fit the server's command, the test itself rejects the client.
func (s *Status) preview(c config, hello []byte) {
	switch {
	case !fromKrpingd(hello) && !c.sizeGiven:
		s.Size = 0
	case fromKrpingd(hello) && c.adopt(hello) == nil:
		s.describe(&c)
		s.Validate = c.validate
	}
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
