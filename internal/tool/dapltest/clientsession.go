package dapltest

import (
	"cmp"
	"context"
	"sync/atomic"

	"golang.org/x/sys/unix"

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
func (v *clientSession) admit() {
	request, err := v.cr.Query()
	v.Update(func(p *session.Progress) {
		p.Role, p.Local, p.Peer = "server", request.Local, request.Remote
		p.Adapter, p.Device = v.adapterListener.info.Name, v.adapterListener.info.Device
	})
	v.refused = cmp.Or(err, v.accept())
	if v.refused != nil {
		reason := make([]byte, 128) // every transport has room for that
		_ = v.cr.Reject(reason[:encodeRefusal(reason, v.refused)])
	}
}

func (v *clientSession) accept() (err error) {
	if err := v.server.Session.CheckRoom(); err != nil {
		return err
	}
	if err := v.reserve(1, 0); err != nil {
		return err
	}
	v.control, err = v.adapterListener.takeControl()
	v.scope.Add(v.control.free)
	if err != nil {
		return err
	}
	if err := v.control.createBuffer(&v.control.events, v.adapterListener.pz, clientInfoMessage, commandMessage); err != nil {
		return err
	}
	return v.cr.Accept(v.control.EP, nil)
}

func (v *clientSession) reserve(clients int, memory int64) error {
	quota := &v.server.quota
	err := quota.take(clients, memory)
	if err == nil {
		v.scope.Add(func() error { return quota.take(-clients, -memory) })
	}
	return err
}

func (v *clientSession) free(result *error) {
	defer v.server.release(result)
	v.scope.Close(result)
}

// A clientRunner is a clientSession as a [session.Job].
type clientRunner struct{ *clientSession }

func (v clientRunner) Run(ctx context.Context, s *session.Session) (err error) {
	if v.begun.Swap(true) {
		return context.Cause(ctx)
	}
	v.Session = s
	defer v.free(&err)
	if v.refused != nil {
		return v.refused
	}
	v.testFaults = v.server.Faults.ForClient()
	ctx, cancel := v.testFaults.Watch(ctx, v.Timeout)
	defer cancel()
	return v.Verdict(ctx, v.serve(v.Watch(ctx, &v.scope)))
}

func (v *clientSession) serve(w dapl.Watch) error {
	c := v.control
	if err := c.Established(w); err != nil {
		return err
	}
	v.Update(func(p *session.Progress) { p.State = session.Running })
	asked, client, err := v.readCommand(w)
	var t dataTest
	firstPort := v.server.port + 1
	if err == nil && asked.kind != quitTest {
		t, firstPort, err = v.prepare(&asked)
	}
	answer, length := c.bytes(serverInfoMessage), controlLen
	if err != nil {
		length = encodeRefusal(answer, err)
	} else {
		encode(answer, serverInfo{Version: protocolVersion, LittleEndian: 1, FirstPort: uint32(firstPort)})
	}
	if err == nil && t == nil {
		v.server.quit(errQuit)
		<-v.server.closed // so that the client can start the next server at once
	}
	err = cmp.Or(err, v.answer(w, length))
	if err != nil || t == nil {
		return err
	}

	if err := t.run(w, client); err != nil {
		return err
	}
	if asked.kind == transactionTest {
		v.Printf("Server: Transaction Test Finished for this client")
	} else {
		v.Printf("Server: Finished performance test.  Detaching.\nServer: Finished performance test.  Exiting.")
	}
	return nil
}

// readCommand returns a command that is sound, and within the limits.
func (v *clientSession) readCommand(w dapl.Watch) (command, peer, error) {
	c := v.control
	if err := w.Receive(c.Receives, controlLen); err != nil {
		return command{}, peer{}, dapl.During("waiting for the client's info", err)
	}
	info := decode[clientInfo](c.bytes(clientInfoMessage))
	if err := checkVersion(&v.Run, "Server", protocolVersion, info.Version); err != nil {
		return command{}, peer{}, err
	}
	if err := w.Receive(c.Receives, controlLen); err != nil {
		return command{}, peer{}, dapl.During("waiting for the client's command", err)
	}
	asked, err := decodeCommand(info.Kind, c.bytes(commandMessage))
	if err != nil {
		return command{}, peer{}, refusal(unix.EPROTO, err)
	}
	v.Update(asked.describe)
	v.Debug = v.Debug || asked.debug
	return asked, peer{littleEndian: info.LittleEndian}, nil
}

// prepare opens the adapter again, so that the test's objects and trace are its session's own.
func (v *clientSession) prepare(asked *command) (t dataTest, firstPort int, err error) {
	if err := v.reserve(0, asked.memory()); err != nil {
		return nil, 0, err
	}
	v.Faults = v.testFaults
	e := testEnv{Run: &v.Run, command: asked, scope: &v.scope, info: v.adapterListener.info, isServer: true}
	if e.ia, err = v.Open(&v.scope, e.info.Name); err != nil {
		return nil, 0, err
	}
	if t, err = e.prepare(); err != nil {
		return nil, 0, err
	}
	firstPort, err = v.server.quota.listen(t, asked.connections())
	return t, firstPort, err
}

// answer sends the server's one message, and ends the control connection.
func (v *clientSession) answer(w dapl.Watch, length int) error {
	c := v.control
	err := c.IgnorePeerClose(c.Send(w, c.segments(serverInfoMessage, length)))
	if err == nil {
		err = c.Disconnect(w)
	}
	return dapl.During("answering the client", cmp.Or(err, c.free()))
}
