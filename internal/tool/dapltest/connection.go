package dapltest

import (
	"bytes"
	"cmp"

	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// A connection is one end of a data connection.
type connection struct {
	*dapl.Link
	// A server listens for it at a port of its own, until the request comes.
	requests  *dapl.Events
	listening dapl.Scope
	port      int
}

func (e testEnv) createConnection(pz *kdapl.PZ, attr *kdapl.EPAttr) (c *connection, err error) {
	c = new(connection)
	c.Link, err = e.scope.CreateLink(e.ia, pz, attr, e.mode())
	if err != nil || !e.isServer {
		return c, err
	}
	if c.requests, err = e.scope.CreateEvents(e.ia, 8, kdapl.EVDCR, dapl.Block); err == nil {
		e.scope.Add(c.listening.Free)
	}
	return c, err
}

// listenAll implements [dataTest].
func (e testEnv) listenAll(connections []*connection, first int) (int, error) {
	for i, c := range connections {
		if err := e.listenFor(c, first+i); err != nil {
			for _, made := range connections[:i] {
				err = cmp.Or(made.listening.Free(), err)
			}
			return first + i, err
		}
	}
	return 0, nil
}

func (e testEnv) listenFor(c *connection, port int) error {
	c.port = port
	if e.rsps {
		rsp, err := e.ia.CreateRSP(kdapl.Qualifier(port), c.EP, c.requests.EVD)
		if err == nil {
			c.listening.Add(rsp.Free)
		}
		return err
	}
	psp, err := e.ia.CreatePSP(kdapl.Qualifier(port), c.requests.EVD, kdapl.PSPConsumer)
	if err == nil {
		c.listening.Add(psp.Free)
	}
	return err
}

// establish makes the connection that has this index in the test.
func (e testEnv) establish(w dapl.Watch, c *connection, peer peer, index int, greeting string) error {
	if e.isServer {
		return e.accept(w, c, greeting)
	}
	params := peer.firstPort
	params.Qualifier += kdapl.Qualifier(index)
	c.port, params.PrivateData = int(params.Qualifier), []byte(greeting)
	_, err := e.Connect(w, c.Link, params, nil)
	return err
}

func (e testEnv) accept(w dapl.Watch, c *connection, greeting string) error {
	event, err := w.Next(c.requests)
	if err != nil {
		return err
	}
	request, err := event.CR.Query()
	if err != nil {
		return err
	}
	if !bytes.HasPrefix(request.PrivateData, []byte(greeting)) {
		e.Printf("--Private Data mismatch!")
	}
	ep := c.EP
	if request.EP != nil {
		ep = nil
	}
	if err := cmp.Or(event.CR.Accept(ep, nil), c.listening.Free()); err != nil {
		return err
	}
	return c.Established(w)
}
