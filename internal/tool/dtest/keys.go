package dtest

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// A key message names a buffer: its address, length and STag, big-endian. Each end sends one when
// it has connected, and one to close the write phase and the read phase.
const (
	keyLen      = 16
	keyMessages = 3
)

type keys struct {
	// remote is the buffer that the peer named last.
	remote   kdapl.RemoteSegment
	received int
}

func (t *test) send(local []kdapl.Segment) error {
	t.trace("calling post_send")
	if err := t.link.Send(t.watch, local); err != nil {
		return err
	}
	t.trace("send_msg completed")
	t.Meter.Add(stats.Work{Counters: stats.Counters{SendBytes: uint64(local[0].Length), SendMsgs: 1}})
	return nil
}

func (t *test) receive(length int) error {
	if err := t.watch.Receive(t.link.Receives, length); err != nil {
		return err
	}
	t.Meter.Add(stats.Work{Counters: stats.Counters{RecvBytes: uint64(length), RecvMsgs: 1}})
	return nil
}

func (t *test) sendKey(b dapl.Buffer) error {
	binary.BigEndian.PutUint64(t.keyOut.Bytes, b.Remote.Address)
	binary.BigEndian.PutUint32(t.keyOut.Bytes[8:], uint32(t.size))
	binary.BigEndian.PutUint32(t.keyOut.Bytes[12:], b.Remote.Context)
	return t.send(t.keyOut.All())
}

func (t *test) receiveKey() error {
	if err := t.receive(keyLen); err != nil {
		return err
	}
	message := t.keysIn.Bytes[t.received*keyLen:]
	t.received++
	if size := binary.BigEndian.Uint32(message[8:]); size != uint32(t.size) {
		return errno.Errorf(unix.EPROTO, "the peer's buffer has %d bytes and this one has %d: give both ends the same -b", size, t.size)
	}
	t.remote = kdapl.RemoteSegment{Address: binary.BigEndian.Uint64(message), Length: t.size, Context: binary.BigEndian.Uint32(message[12:])}
	return nil
}

func (t *test) sayRemote() {
	t.say("Received RMR from remote: r_iov: r_key_ctx=%x,va=%x,len=%#x", t.remote.Context, t.remote.Address, t.remote.Length)
}

// greet is the first exchange of keys.
func (t *test) greet() error {
	ep, err := t.NoteConnected(&t.link)
	if err != nil {
		return err
	}
	own := t.target.Remote
	t.trace("dat_evd_wait for h_conn_evd completed")
	t.always("CONNECTED!")
	t.trace("Send RMR to remote: snd_msg: r_key_ctx=%x,pad=0,va=%x,len=%#x", own.Context, own.Address, t.size)
	t.say("Send RMR msg to remote: r_key_ctx=%#x,va=%#x,len=%#x", own.Context, own.Address, t.size)
	if err := t.sendKey(t.target); err != nil {
		return err
	}
	t.trace("Waiting for remote to send RMR data")
	if err := t.receiveKey(); err != nil {
		return err
	}
	t.trace("dat_evd_wait h_dto_rcv_evd completed")
	t.always("remote RMR data arrived!")
	t.trace("Received RMR from remote: r_iov: r_key_ctx=%x,pad=0,va=%x,len=%#x", t.remote.Context, t.remote.Address, t.remote.Length)
	t.sayRemote()
	t.say("Query EP: LOCAL addr %v port %x", ep.Local.Addr(), ep.Local.Port())
	t.say("Query EP: REMOTE addr %v port %x", ep.Remote.Addr(), ep.Remote.Port())
	t.trace("connect_ep complete")
	return nil
}

// awaitClosingKey waits for the peer to finish a phase, which is "write" or "read".
func (t *test) awaitClosingKey(phase string) error {
	t.trace("waiting for message receive event")
	if err := t.receiveKey(); err != nil {
		return err
	}
	t.always("inbound rdma_%s; send message arrived!", phase)
	t.trace("Received RMR from remote: r_iov: ctx=%x,pad=0,va=%#x,len=%#x", t.remote.Context, t.remote.Address, t.remote.Length)
	t.trace("inbound rdma_write; send msg event SUCCESS!!!") // in both phases
	t.sayRemote()
	return nil
}
