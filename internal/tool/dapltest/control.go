package dapltest

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// A control is one end of the connection on which a client asks for a test:
//
//  1. The client sends its info and its command.
//  2. The server makes all the test's listeners, and answers with the first one's port.
//  3. The server disconnects, and the test runs on connections of its own.
//
// As in the 2005 kdapltest, its events come by upcall.
type control struct {
	dapl.Link
	buffer dapl.Buffer
}

// The messages, in their order on the wire and in the buffer.
const (
	clientInfoMessage = iota
	commandMessage
	serverInfoMessage
	controlMessages
)

func (c *control) createBuffer(scope *dapl.Scope, pz *kdapl.PZ, incoming ...int) (err error) {
	if c.buffer, err = scope.CreateBuffer(pz, controlMessages*controlLen, kdapl.LocalRead|kdapl.LocalWrite); err != nil {
		return err
	}
	for _, message := range incoming {
		err = cmp.Or(err, c.PostEarly(c.segments(message, controlLen)))
	}
	return err
}

func (c *control) bytes(message int) []byte { return c.buffer.Bytes[message*controlLen:][:controlLen] }

func (c *control) segments(message, length int) []kdapl.Segment {
	return c.buffer.Segments(message*controlLen, length, 1)
}

func checkVersion(r *dapl.Run, who string, server, client uint32) error {
	if server == client {
		return nil
	}
	r.Printf("DT_cs_%s: DAPLTEST VERSION MISMATCH: Server %d, Client %d", who, server, client)
	return errno.Errorf(unix.EPROTO, "the server speaks version %d of the protocol, and the client version %d", server, client)
}

// A dataTest is one end of the test that a command asks for, with its objects made.
type dataTest interface {
	// listen makes a server's service points, from the port first on. If it fails, it leaves none,
	// and returns the port that it could not have.
	listen(first int) (int, error)
	run(w dapl.Watch, peer peer) error
}

// A peer is what the control connection has told about the other end.
type peer struct {
	littleEndian uint32
	// firstPort is where a client connects.
	firstPort kdapl.ConnectParams
}

// A testEnv is what a dataTest works with.
type testEnv struct {
	*dapl.Run
	*command
	scope    *dapl.Scope
	ia       *kdapl.IA
	info     kdapl.IAInfo
	isServer bool
}

// prepare returns nil for a quit.
func (e testEnv) prepare() (dataTest, error) {
	for _, o := range e.ops {
		if err := e.checkAdapter(o); err != nil {
			return nil, err
		}
	}
	switch e.kind {
	case transactionTest:
		return newTransaction(e)
	case performanceTest:
		return newPerformance(e)
	case quitTest:
		return nil, nil
	}
	return nil, errno.Errorf(unix.EINVAL, "there is no test number %d", e.kind)
}

func (e testEnv) checkAdapter(o op) error {
	starts, segments := o.byServer == e.isServer, e.info.MaxSegments
	if o.transfer == rdmaRead {
		segments = min(segments, e.info.MaxReadSegments)
	}
	switch {
	case o.transfer == rdmaRead && e.info.MaxReads == 0:
		return errno.Errorf(unix.EOPNOTSUPP, "adapter %s cannot do %v: it has no RDMA Read", e.info.Name, o)
	case o.segments > segments && (starts || o.transfer == sendRecv):
		return errno.Errorf(unix.EOPNOTSUPP, "adapter %s cannot do %v: its limit for the segments of an %v is %d", e.info.Name, o, o.transfer, segments)
	case o.length() > e.info.MaxMessageSize:
		return errno.Errorf(unix.EOPNOTSUPP, "adapter %s cannot do %v: its longest message has %d bytes", e.info.Name, o, e.info.MaxMessageSize)
	}
	return nil
}

func (e testEnv) mode() dapl.Mode {
	if e.poll {
		return dapl.Poll
	}
	return dapl.Block
}

// privileges is the least that this end's buffer for an OP needs.
func (e testEnv) privileges(o op) kdapl.Privileges {
	if o.byServer != e.isServer {
		return [...]kdapl.Privileges{rdmaRead: kdapl.RemoteRead, rdmaWrite: kdapl.RemoteWrite, sendRecv: kdapl.LocalWrite}[o.transfer]
	}
	if o.transfer == rdmaRead {
		return e.info.ReadSink
	}
	return kdapl.LocalRead
}

// post starts an OP.
func post(ep *kdapl.EP, t transfer, local []kdapl.Segment, remote kdapl.RemoteSegment, flags kdapl.CompletionFlags) error {
	switch t {
	case rdmaRead:
		return ep.PostRead(local, remote, 0, flags)
	case rdmaWrite:
		return ep.PostWrite(local, remote, 0, flags)
	case sendRecv:
		return ep.PostSend(local, 0, flags)
	}
	return errno.Errorf(unix.EINVAL, "there is no transfer number %d", t)
}
