package iwarp

import (
	"context"
	"net"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
	"github.com/krpingd/krpingd/verbs/internal/seal"
	"github.com/krpingd/krpingd/verbs/internal/soft"
	"github.com/krpingd/krpingd/verbs/iwarp/internal/wire"
)

// A request is a connection that waits for its MPA reply. The reply is the first write to the
// socket, and small, so writing it never blocks.
type request struct {
	seal.Provider
	device *device
	conn   *net.TCPConn
	frame  wire.Handshake
	answer provider.Answer
}

func (r *request) Device() verbs.Device { return r.device }

func (r *request) Info() verbs.ConnInfo {
	var matching verbs.ConnParams
	if r.frame.Enhanced {
		matching.ORD = soft.MaxReads
	}
	_, t := replyTo(r.frame, matching)
	t.Local, t.Remote = inet.AddrPortOf(r.conn.LocalAddr()), inet.AddrPortOf(r.conn.RemoteAddr())
	return t.ConnInfo
}

func (r *request) Accept(_ context.Context, with verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	q, _ := with.(*qp)
	badParams := checkParams(params)
	if err := r.answer.Accept(q != nil && q.device == r.device, badParams, func() error { return q.claim(nil) }); err != nil {
		return verbs.ConnInfo{}, err
	}
	reply, agreed := replyTo(r.frame, params)
	if err := r.send(reply, provider.TOSOr(params, 0)); err != nil {
		_ = r.conn.Close()
		return verbs.ConnInfo{}, q.abandon(errno.Errorf(unix.ECONNRESET, "the peer left before it was accepted: %w", err))
	}
	return q.establish(r.conn, agreed)
}

func (r *request) Reject(privateData []byte) error {
	if err := r.answer.Reject(privateData, maxPrivateData); err != nil {
		return err
	}
	reply, _ := replyTo(r.frame, verbs.ConnParams{PrivateData: privateData})
	reply.Reject = true
	_ = r.send(reply, 0) // a peer that has left needs no rejection
	return r.conn.Close()
}

func (r *request) send(reply wire.Handshake, tos uint8) error {
	setDeadAfter(r.conn)
	raw, err := r.conn.SyscallConn()
	if err == nil {
		err = setTOS(raw, inet.AddrPortOf(r.conn.RemoteAddr()).Addr(), tos)
	}
	if err == nil {
		_, err = r.conn.Write(reply.Append(nil))
	}
	return err
}
