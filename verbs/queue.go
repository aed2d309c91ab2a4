package verbs

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A CQ is a completion queue. Once it has overflowed, it gives EOVERFLOW after its last completion.
type CQ interface {
	// Poll moves ready completions into out and returns how many. It never blocks.
	Poll(out []Completion) (int, error)
	// Wait is Poll that blocks until it has a completion, ctx ends or the CQ is closed.
	Wait(ctx context.Context, out []Completion) (int, error)
	// Grow makes room for at least depth completions. A device that cannot gives EOPNOTSUPP.
	Grow(depth int) error
	// Close frees the queue, which no QP may still use.
	Close() error

	seal.Interface
}

// An SRQ is a shared receive queue. Each receive completes on the CQ of the QP that took it, and
// the failure of a QP flushes none that are still waiting.
type SRQ interface {
	// PostRecv is as in [QP].
	PostRecv(requests []RecvRequest) (int, error)
	// Grow is as in [CQ].
	Grow(depth int) error
	// Close frees the queue, which no QP may still use.
	Close() error

	seal.Interface
}

// QPConfig describes a queue pair. All of its objects belong to one device.
type QPConfig struct {
	PD             PD
	SendCQ, RecvCQ CQ
	// SRQ, if set, takes the place of the QP's own receive queue.
	SRQ SRQ

	SendDepth, RecvDepth int
	// MaxSGEs is the longest Local list of any request. Zero means 1.
	MaxSGEs int
	// MaxInline asks that Sends and Writes of up to so many bytes go to the device within their
	// request, which saves it a trip to memory. Their keys are then not checked. [QP.MaxInline] tells what was granted.
	MaxInline int
	// Datagram makes a QP for Sends of one packet, which may be lost. Like a connected UDP socket it has one
	// destination. It receives from anyone, and drops what finds no receive. [QP.Connect] and [Request.Accept]
	// take no private data, and tell only the client where to send: the server learns that from a datagram,
	// and calls [QP.ConnectTo]. Neither end hears of the other's leaving.
	Datagram bool
}

// A DepthError says that a device cannot have so deep a send queue, though its [Limits] allow it. It matches EINVAL.
type DepthError struct {
	Asked, Most int
}

// Error gives both depths.
func (e *DepthError) Error() string {
	return fmt.Sprintf("a send queue of %d is too deep: the most that it takes is %d", e.Asked, e.Most)
}

// Unwrap returns EINVAL.
func (*DepthError) Unwrap() error { return unix.EINVAL }

// A ByteWait is what [QP.AwaitByte] waits for.
type ByteWait struct {
	At   *byte
	Want byte
	// NeverSleep keeps it spinning. Otherwise, after 5 ms of quiet, it may be late by 2% of its wait.
	NeverSleep bool
}

// A QP is a queue pair: one end of one connection, which is reliable unless it has [QPConfig.Datagram].
type QP interface {
	// Number tells this QP's completions from those of others on the device.
	Number() uint32
	// MaxInline is as much of [QPConfig.MaxInline] as the device has. Software has none, and needs none.
	MaxInline() int
	// Connect asks the listener at the end of route for a connection. It gives ECONNREFUSED if
	// nobody listens, and a [*RejectError] if the listener says no. On a NIC, a rejection with
	// no private data cannot be told from the first. A failure ends the QP.
	Connect(ctx context.Context, route Route, params ConnParams) (ConnInfo, error)
	// Prepare takes the place of a connection manager's handshake, with ConnectTo. The caller brings its result
	// to the peer. Such a QP sends nothing of its own accord, and does not hear of the peer's leaving.
	Prepare(local LocalPath) (QPAddress, error)
	// ConnectTo follows Prepare. params must have the MTU, and nothing for a handshake. What the peer sends before it is lost.
	ConnectTo(peer QPAddress, params ConnParams) (ConnInfo, error)
	// PostSend queues requests in order, up to the first bad one, and returns how many it took.
	// It gives ENOMEM when the queue is full, and ENOTCONN before the QP has connected.
	PostSend(requests []SendRequest) (int, error)
	// PostRecv is the same for receives, which may be posted before connecting.
	PostRecv(requests []RecvRequest) (int, error)
	// AwaitByte spins until the peer's Write has put the wanted byte in place, or until ctx or the QP ends.
	// Software providers place a Write in order, so its earlier bytes may then be read. Most NICs
	// do too, though no standard says so.
	AwaitByte(ctx context.Context, wait ByteWait) error
	// Disconnect ends the connection and flushes outstanding work. It may be called at any time.
	Disconnect()
	// Done is closed once the QP has ended, for whatever reason. On a NIC, a failed completion
	// ends it only when the CQ is polled.
	Done() <-chan struct{}
	// Err is nil until then. After an orderly end it is [ErrDisconnected] or [ErrPeerDisconnected].
	Err() error
	// Packets reports the transport's counters, which are final once the QP has ended, or false
	// if the device shows none.
	Packets() (PacketCounters, bool)
	// Unacknowledged returns how many bytes, with their headers, the QP has handed to TCP and the peer's host has not yet
	// acknowledged. Software iWARP completes a Send or a Write as soon as TCP has it, so only a 0 here shows that the work has
	// arrived. The call also prompts the peer to acknowledge at once. Any other device, and a QP that has ended, gives 0.
	Unacknowledged() int
	// Close disconnects and frees the QP. Outstanding work may vanish without a completion.
	Close() error

	seal.Interface
}
