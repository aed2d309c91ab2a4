package dtest

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/kdapl"
)

const (
	qualifier   = 45248
	greetingLen = 48
)

// greeting is the private data, which counts up from 1 in a request and from 2 in an acceptance.
func greeting(first byte) []byte {
	data := make([]byte, greetingLen)
	for i := range data {
		data[i] = first + byte(i)
	}
	return data
}

func checkGreeting(data []byte, first byte) error {
	if !bytes.HasPrefix(data, greeting(first)) {
		return errno.Errorf(unix.EPROTO, "the peer is no dtest: its private data is %.16x", data)
	}
	return nil
}

func (t *test) sayLocalAddress() {
	if len(t.info.Addrs) > 0 {
		family := map[bool]string{true: "AF_INET", false: "AF_INET6"}[t.info.Addrs[0].Is4()]
		t.say("Local Address %s - %v port %d", family, t.info.Addrs[0], qualifier)
	}
}

// accept is the server's way to a connection.
func (t *test) accept() error {
	waiting, cancel := t.UntilFirstClient(t.watch, netip.AddrPort{})
	defer cancel()
	adapter, err := t.serverAdapter(waiting)
	if err != nil {
		return err
	}
	t.trace("Running as server")
	t.say("Running as server - %s v2", adapter)
	if err := t.createAll(adapter); err != nil {
		return err
	}
	t.sayLocalAddress()
	cr, err := t.awaitRequest(waiting)
	if err != nil {
		return err
	}
	request, err := cr.Query()
	t.Update(func(p *session.Progress) { p.State, p.Peer = session.Connecting, request.Remote })
	if err = cmp.Or(err, checkGreeting(request.PrivateData, 1)); err == nil {
		t.peerIsKrpingd, err = t.checkDigest(request.PrivateData[greetingLen:])
	}
	if err != nil {
		return cmp.Or(err, cr.Reject(fmt.Appendf(nil, "%.128s", err)))
	}
	if err := timeout.Sleep(t.watch, time.Duration(t.acceptDelay)*time.Second); err != nil {
		return err
	}
	t.trace("Accepting connect request from client")
	if err := cr.Accept(t.link.EP, greeting(2)); err != nil {
		return err
	}
	t.trace("dat_cr_accept completed")
	t.always("Waiting for connect response")
	return t.link.Established(t.watch)
}

// serverAdapter leaves the choice among several default adapters to the address that the client calls.
func (t *test) serverAdapter(waiting context.Context) (string, error) {
	names, err := t.AdapterNames(t.provider, netip.IPv4Unspecified())
	if err != nil || len(names) == 1 {
		return cmp.Or(names...), err
	}
	if err := t.openSideChannel(netip.Addr{}); err != nil {
		return "", err
	}
	reached, err := t.sideServer.awaitConn(waiting)
	if err != nil {
		return "", err
	}
	if serving, err := t.AdapterNames("", reached); err == nil && slices.Contains(names, serving[0]) {
		return serving[0], nil
	}
	return names[0], nil
}

func (t *test) openSideChannel(addr netip.Addr) (err error) {
	if t.sideServer, err = listenSideChannel(addr); err != nil {
		return err
	}
	t.scope.Add(t.sideServer.close)
	t.Update(func(p *session.Progress) {
		p.State, p.Local = session.Listening, netip.AddrPortFrom(cmp.Or(addr, netip.IPv4Unspecified()), sidePort)
	})
	t.always("Server is waiting for client connection to send server info")
	t.Session.Ready()
	return nil
}

// awaitRequest listens for RDMA before it tells anyone where, which the real server does the other
// way round.
func (t *test) awaitRequest(waiting context.Context) (cr *kdapl.CR, err error) {
	t.trace("Creating service point for listen")
	psp, err := t.ia.CreatePSP(qualifier, t.requests.EVD, kdapl.PSPConsumer)
	if err != nil {
		return nil, err
	}
	defer func() { err = cmp.Or(err, psp.Free()) }()
	t.trace("dat_psp_created for server listen")
	if t.sideServer == nil {
		// Clients may call any address, unless the adapter is out of their reach.
		var only netip.Addr
		if t.info.Addrs[0].IsLoopback() {
			only = t.info.Addrs[0]
		}
		if err := t.openSideChannel(only); err != nil {
			return nil, err
		}
	}
	// dtest_suite.sh counts the lines with "waiting", and the real server prints the next only now.
	if len(t.sideServer.conns) == 0 {
		if _, err := t.sideServer.awaitConn(waiting); err != nil {
			return nil, err
		}
	}
	t.sideServer.start(t.announce)
	defer t.sideServer.stop()
	t.trace("Server waiting for connect request..")
	t.say("Server waiting for connect request on port %x", qualifier)
	event, err := t.requests.Next(waiting)
	if err == nil {
		t.trace("dat_evd_wait for cr_evd completed")
	}
	return event.CR, err
}

func (t *test) announce(reached netip.Addr) announcement {
	if !t.info.Serves(reached) {
		reached = t.info.Addrs[0]
	}
	return announcement{addr: reached, provider: t.info.Name}
}

// connect is the client's way to a connection.
func (t *test) connect() error {
	t.trace("Running as client")
	t.say("Running as client - waiting for server input")
	addrs, err := inet.LookUpEach(t.watch, "ip", t.host, t.Timeout)
	if err != nil {
		return err
	}
	t.Update(func(p *session.Progress) { p.Peer = netip.AddrPortFrom(addrs[0], sidePort) })
	if t.side, err = t.dialSideChannel(addrs); err != nil {
		return err
	}
	server := cmp.Or(t.side.addr, t.side.reached)
	adapter, err := t.clientAdapter(server)
	if err != nil {
		return err
	}
	t.say("Running as %s client v2", adapter)
	if err := t.createAll(adapter); err != nil {
		return err
	}
	t.sayLocalAddress()
	t.always("Server Name: %s", t.host)
	t.trace("Server Net Address: %v", server)
	t.say("Server Net Address: %v port %x", server, qualifier)
	t.trace("Connecting to server")

	params := kdapl.ConnectParams{Addr: server, Qualifier: qualifier, PrivateData: greeting(1)}
	t.peerIsKrpingd = t.side.fromKrpingd
	if t.peerIsKrpingd {
		params.PrivateData = append(params.PrivateData, t.flagDigest()...)
	}
	if t.Timeout > 0 {
		params.Timeout = t.Timeout + time.Duration(t.acceptDelay)*time.Second
	}
	return t.measure(&t.connecting, func() error {
		answer, err := t.Connect(t.watch, &t.link, params, sync.OnceFunc(func() {
			t.trace("dat_ep_connect completed")
			t.always("Waiting for connect response")
		}))
		if err != nil && t.peerIsKrpingd && len(answer) > 0 {
			return fmt.Errorf("%w: %.128s", err, bytes.TrimRight(answer, "\x00"))
		}
		if err = cmp.Or(err, checkGreeting(answer, 2)); err == nil {
			t.Session.Ready()
		}
		return err
	})
}

// clientAdapter is the one that the server named, as with Debian's, if this machine has it. But a
// peer never moves a test onto software, or its user might believe that a NIC had passed.
func (t *test) clientAdapter(server netip.Addr) (string, error) {
	own, err := t.AdapterNames(t.provider, server)
	adapters := t.Registry.Adapters()
	find := func(name string) kdapl.Adapter {
		if i := slices.IndexFunc(adapters, func(a kdapl.Adapter) bool { return a.Name == name }); i >= 0 {
			return adapters[i]
		}
		return kdapl.Adapter{}
	}
	mine, theirs := find(cmp.Or(own...)), find(t.side.provider)
	if theirs.Device != "" && (theirs.Device == mine.Device || !t.IsSoftware(theirs.Device)) {
		return theirs.Name, nil
	}
	if err == nil && mine.Device == "" && theirs.Device != "" {
		// The user's own name is unknown, as a script that relies on the server's would have it.
		if usual, err := t.AdapterNames("", server); err == nil && find(usual[0]).Device == theirs.Device {
			return theirs.Name, nil
		}
	}
	return cmp.Or(own...), err
}

func (t *test) disconnect() error {
	t.disconnecting = true
	t.trace("Disconnect and Free EP %s", address(t.link.EP))
	if !t.isServer() {
		t.trace("dat_ep_disconnect")
		if err := t.link.EP.Disconnect(kdapl.Graceful); err != nil {
			return err
		}
		t.trace("dat_ep_disconnect completed")
	}
	err := t.link.Disconnected(t.watch)
	if err == nil {
		t.trace("dat_evd_wait for h_conn_evd completed")
	}
	return err
}
