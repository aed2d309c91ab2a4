package dapltest

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

func (j *job) runClient(ctx context.Context) (err error) {
	j.Update(func(p *session.Progress) {
		p.Role = "client"
		j.describe(p)
	})
	if j.validate {
		for _, o := range validationOps() {
			j.Printf("NOTE: Adding OP \"%s SR\" - for validation", side(o.byServer))
		}
	}
	j.Printf("Server Name: %s ", j.host)
	addrs, err := inet.LookUpEach(ctx, "ip", j.host, j.Timeout)
	if err != nil {
		return err
	}
	addr := addrs[0]
	j.Printf("Server Net Address: %v", addr)
	j.Update(func(p *session.Progress) { p.Peer = netip.AddrPortFrom(addr, uint16(j.port)) })
	defer j.Printf("DT_cs_Client: ========== End of Work -- Client Exiting")

	var scope dapl.Scope
	defer scope.Close(&err)
	e, c, err := j.openClient(&scope, addr)
	if err != nil {
		return err
	}
	dataTest, err := e.prepare()
	if err != nil {
		return err
	}
	w := j.Watch(ctx, &scope)
	peer, err := j.ask(w, c, kdapl.ConnectParams{Addr: addr, Qualifier: kdapl.Qualifier(j.port), QoS: j.qos}, addrs[1:])
	if err != nil {
		return err
	}
	j.Session.Ready()
	j.Printf("DT_cs_Client: Starting Test ... ")
	if dataTest == nil {
		j.Printf("Quit_Cmd.server_name: %s", j.host)
		j.Printf("Quit_Cmd.device_name: %s", j.adapter)
		return c.Disconnected(w)
	}
	return dataTest.run(w, peer)
}

func (c *command) describe(p *session.Progress) {
	p.Test, p.Validate = c.kind.String(), c.validate
	if c.kind == performanceTest {
		p.Size = c.ops[0].length()
	}
}

func (j *job) openClient(scope *dapl.Scope, server netip.Addr) (e testEnv, c *control, err error) {
	e, c = testEnv{Run: &j.Run, command: &j.command, scope: scope}, new(control)
	if e.ia, err = j.OpenFor(scope, j.adapter, server); err != nil {
		return e, nil, err
	}
	pz, err := scope.CreatePZ(e.ia)
	if err != nil {
		return e, nil, err
	}
	link, err := scope.CreateLink(e.ia, pz, nil, dapl.Upcall)
	if err != nil {
		return e, nil, err
	}
	if e.info, err = j.Describe(e.ia); err != nil {
		return e, nil, err
	}
	j.adapter, c.Link = e.info.Name, *link
	if ep, err := c.EP.Query(); err != nil || ep.Attr.RequestDTOs < 2 {
		return e, nil, cmp.Or(err, errno.Errorf(unix.EOPNOTSUPP, "adapter %s cannot queue two Sends", e.info.Name))
	}
	return e, c, c.createBuffer(scope, pz, serverInfoMessage)
}

// ask is the client's side of the control connection.
func (j *job) ask(w dapl.Watch, c *control, server kdapl.ConnectParams, others []netip.Addr) (peer, error) {
	if rejection, err := j.Connect(w, &c.Link, server, nil, others...); err != nil {
		return peer{}, cmp.Or(decodeRefusal(rejection), err)
	}
	reached, err := j.NoteConnected(&c.Link)
	if err != nil {
		return peer{}, err
	}
	if slices.Contains(others, reached.Remote.Addr()) {
		server.Addr = reached.Remote.Addr()
	}
	j.encode(c.bytes(clientInfoMessage), c.bytes(commandMessage))
	for _, message := range []int{clientInfoMessage, commandMessage} {
		// An answer shows that these arrived, and a flush of the receive that they did not.
		if err := c.EP.PostSend(c.segments(message, controlLen), 0, 0); err != nil {
			return peer{}, err
		}
	}
	event, err := w.Next(c.Receives)
	answer := c.bytes(serverInfoMessage)
	if err = cmp.Or(err, decodeRefusal(answer[:event.Length])); err == nil {
		err = dapl.MessageError(event, controlLen)
	}
	if err != nil {
		return peer{}, harness.During("asking for the test", err)
	}
	info := decode[serverInfo](answer)
	if err := checkVersion(&j.Run, "Client", info.Version, protocolVersion); err != nil {
		return peer{}, err
	}
	server.Qualifier = kdapl.Qualifier(info.FirstPort)
	if info.FirstPort == 0 {
		return peer{}, errno.New(unix.EPROTO, "the server named port 0 for the test")
	}
	return peer{littleEndian: info.LittleEndian, firstPort: server}, nil
}
