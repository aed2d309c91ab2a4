package dapltest

import (
	"cmp"
	"context"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs/fault"
)

// A clientSession is the server's session for one client.
type clientSession struct {
	dapl.Run
	server          *server
	adapterListener *adapterListener
	cr              *kdapl.CR
	control         *serverControl
	// refused is why the client was not let in.
	refused error
	scope   dapl.Scope
	// Whoever sets begun frees the session.
	begun atomic.Bool
	// testFaults become the Faults unless the client asks for Quit, which must always work.
	testFaults *fault.Injector
}

// admit answers the request on the listener's own goroutine, so that a flood of them makes no backlog.
func (c *clientSession) admit() {
	request, err := c.cr.Query()
	c.Update(func(p *session.Progress) {
		p.Role, p.Local, p.Peer = "server", request.Local, request.Remote
		p.Adapter, p.Device = c.adapterListener.info.Name, c.adapterListener.info.Device
	})
	c.refused = cmp.Or(err, c.accept())
	if c.refused != nil {
		reason := make([]byte, 128) // every transport has room for that
		_ = c.cr.Reject(reason[:encodeRefusal(reason, c.refused)])
	}
}

func (c *clientSession) accept() (err error) {
	if err := c.server.Session.CheckRoom(); err != nil {
		return err
	}
	if err := c.reserve(1, 0); err != nil {
		return err
	}
	c.control, err = c.adapterListener.takeControl()
	c.scope.Add(c.control.free)
	if err != nil {
		return err
	}
	if err := c.control.createBuffer(&c.control.events, c.adapterListener.pz, clientInfoMessage, commandMessage); err != nil {
		return err
	}
	return c.cr.Accept(c.control.EP, nil)
}

func (c *clientSession) reserve(clients int, memory int64) error {
	quota := &c.server.quota
	err := quota.take(clients, memory)
	if err == nil {
		c.scope.Add(func() error { return quota.take(-clients, -memory) })
	}
	return err
}

func (c *clientSession) free(result *error) {
	defer c.server.release(result)
	c.scope.Close(result)
}

// A clientRunner is a clientSession as a [session.Job].
type clientRunner struct{ *clientSession }

func (c clientRunner) Run(ctx context.Context, s *session.Session) (err error) {
	if c.begun.Swap(true) {
		return context.Cause(ctx)
	}
	defer c.free(&err)
	if c.refused != nil {
		return c.refused
	}
	c.testFaults = c.server.Faults.ForClient()
	return c.Do(ctx, s, c.testFaults, func(stop context.Context) error { return c.serve(ctx, c.Watch(stop, &c.scope)) })
}

func (c *clientSession) serve(requested context.Context, w dapl.Watch) error {
	link := c.control
	if err := link.Established(w); err != nil {
		return err
	}
	c.Update(func(p *session.Progress) { p.State = session.Running })
	asked, client, err := c.readCommand(w)
	var t dataTest
	firstPort := c.server.port + 1
	if err == nil && asked.kind != quitTest {
		t, firstPort, err = c.prepare(&asked)
	}
	answer, length := link.bytes(serverInfoMessage), controlLen
	if err != nil {
		length = encodeRefusal(answer, err)
	} else {
		encode(answer, serverInfo{Version: protocolVersion, LittleEndian: 1, FirstPort: uint32(firstPort)})
	}
	if err == nil && t == nil {
		return c.quit(requested)
	}
	if err := cmp.Or(err, c.answer(w, length)); err != nil {
		return err
	}

	if err := t.run(w, client); err != nil {
		return err
	}
	if asked.kind == transactionTest {
		c.Printf("Server: Transaction Test Finished for this client")
	} else {
		c.Printf("Server: Finished performance test.  Detaching.\nServer: Finished performance test.  Exiting.")
	}
	return nil
}

// quit closes the server before it answers, so that the client can start the next one at once.
func (c *clientSession) quit(requested context.Context) error {
	c.server.quit(errQuit)
	<-c.server.closed
	// A script may stop the server as soon as its client has the answer, and that cuts nothing short.
	stop := harness.NewStop(requested, harness.Peer{Gone: func() bool { return true }})
	defer stop.Close()
	return c.answer(c.Watch(stop, &c.scope), controlLen)
}

// readCommand returns a command that is sound, and within the limits.
func (c *clientSession) readCommand(w dapl.Watch) (command, peer, error) {
	link := c.control
	if err := w.Receive(link.Receives, controlLen); err != nil {
		return command{}, peer{}, harness.During("waiting for the client's info", err)
	}
	info := decode[clientInfo](link.bytes(clientInfoMessage))
	if err := checkVersion(&c.Run, "Server", protocolVersion, info.Version); err != nil {
		return command{}, peer{}, err
	}
	if err := w.Receive(link.Receives, controlLen); err != nil {
		return command{}, peer{}, harness.During("waiting for the client's command", err)
	}
	asked, err := decodeCommand(info.Kind, link.bytes(commandMessage))
	if err != nil {
		return command{}, peer{}, refusal(unix.EPROTO, err)
	}
	c.Update(asked.describe)
	c.Debug = c.Debug || asked.debug
	return asked, peer{littleEndian: info.LittleEndian}, nil
}

// prepare opens the adapter again, so that the test's objects and trace are its session's own.
func (c *clientSession) prepare(asked *command) (t dataTest, firstPort int, err error) {
	if err := c.reserve(0, asked.memory()); err != nil {
		return nil, 0, err
	}
	c.Faults = c.testFaults
	e := testEnv{Run: &c.Run, command: asked, scope: &c.scope, info: c.adapterListener.info, isServer: true}
	if e.ia, err = c.Open(&c.scope, e.info.Name); err != nil {
		return nil, 0, err
	}
	if t, err = e.prepare(); err != nil {
		return nil, 0, err
	}
	firstPort, err = c.server.quota.listen(t, asked.connections())
	return t, firstPort, err
}

// answer sends the server's one message, and ends the control connection.
func (c *clientSession) answer(w dapl.Watch, length int) error {
	link := c.control
	err := link.IgnorePeerClose(link.Send(w, link.segments(serverInfoMessage, length)))
	if err == nil {
		err = link.Disconnect(w)
	}
	return harness.During("answering the client", cmp.Or(err, link.free()))
}
