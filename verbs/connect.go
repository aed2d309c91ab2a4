package verbs

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs/internal/listen"
	"github.com/krpingd/krpingd/verbs/internal/seal"
)

// A Route is a resolved path to a listener.
type Route struct {
	Source netip.Addr
	Remote netip.AddrPort
	// MTU is the largest path MTU that the route carries, if the device has no [Port.MTU] but has one for each route.
	MTU int
}

// ConnParams is what one end asks of a connection.
type ConnParams struct {
	// PrivateData reaches the peer with the request or the acceptance.
	PrivateData []byte
	// IRD is how many Reads the peer may have in flight here, and ORD how many this end wants in
	// flight there. Zero means 1. Reads beyond the agreed ORD wait their turn.
	IRD, ORD int
	// TOS, unless nil, is the IP type of service of the packets that this end sends. If it is nil, the host or the peer chooses.
	TOS *uint8
	// ServiceLevel, unless nil, is the InfiniBand service level of the packets that this end sends, from 0 to 15.
	// If it is nil, the subnet manager chooses. Other transports ignore it, and so does [QP.ConnectTo], which has that of its [LocalPath].
	ServiceLevel *uint8
	// SourcePort, unless 0, selects the flow of the packets that a connecting end sends. Switches that balance load keep
	// each flow on one path, so the same source port repeats a path. It is from [FirstFlowPort] up.
	// If the device cannot choose its flow, or another program has the port, the connection uses another port.
	// [Path.SourcePort] says what was used. An accepting end ignores SourcePort.
	SourcePort uint16
	// MTU, unless 0, is the path MTU to use: a power of two from 256 to 4096. An end that cannot gives
	// EOPNOTSUPP, as iWARP always does. Unless it is the [ConnInfo.RequestMTU], the peer must give the same.
	MTU int
	// AckTimeout, unless 0, is how long this end first waits for an acknowledgement, rounded up to 4.096 µs
	// times a power of two. iWARP leaves that to TCP.
	AckTimeout time.Duration
	// Retries, unless nil, is how often this end sends a packet again before it gives up, from 0 to 7. iWARP leaves that to TCP.
	Retries *int
	// CRC asks for MPA CRCs. They are used both ways if either end asks.
	CRC bool
}

// ConnInfo describes a connection, or a request for one.
type ConnInfo struct {
	Local, Remote netip.AddrPort
	// PrivateData is the peer's. Some transports pad it with zeros.
	PrivateData []byte
	// IRD and ORD are this end's: as agreed or, in a request, those that would match the peer's.
	IRD, ORD int
	CRC      bool
	// RequestMTU is the path MTU that the connection request has named, or 0 on iWARP.
	RequestMTU int
	// QPN is this end's number on the wire, which iWARP does not have.
	QPN uint32
	// Path is empty in a request.
	Path Path
}

// A Path is how a connection leaves its device. What the device does not tell is left at zero.
type Path struct {
	Port, MTU int
	// Gbps is the rate of the port, in 10^9 bits a second.
	Gbps float64
	GID  GID
	// SourcePort is the UDP or TCP source port of this end's packets.
	SourcePort uint16
	// TOS is the type of service of this end's packets. HasTOS says that the device has set it as asked, or has told it.
	// TCP keeps the two ECN bits for itself, so on iWARP they are 0 here.
	TOS    uint8
	HasTOS bool
}

// FirstFlowPort is the lowest source port that a connection can ask for. RoCEv2 NICs use no lower port.
const FirstFlowPort = 0xc000

// A ListenOption tells a device what it must know of a listener's connections before they come.
type ListenOption func(*listen.Params)

// ListenWithTOS gives the type of service of the acceptances to come. An iWARP NIC takes it from the listener,
// and not from each acceptance. tos may be nil, as in [ConnParams].
func ListenWithTOS(tos *uint8) ListenOption { return func(p *listen.Params) { p.TOS = tos } }

// ListenForDatagrams takes the requests of datagram QPs, whose ports are separate from those of connections.
func ListenForDatagrams() ListenOption { return func(p *listen.Params) { p.Datagram = true } }

// A Listener takes connection requests.
type Listener interface {
	// Addr is the address and port that it listens on.
	Addr() netip.AddrPort
	// Next waits for a request, which the caller must accept or reject.
	Next(ctx context.Context) (Request, error)
	// Close frees the port, and refuses the requests that Next has not returned.
	Close() error

	seal.Interface
}

// A Request is a peer's wish to connect. It outlives its listener, and is answered once.
type Request interface {
	// Device is the device that the request came to. The accepting QP must be on it.
	Device() Device
	// Info tells who asks, and for what.
	Info() ConnInfo
	// Accept connects qp to the peer. After EINVAL, the request is still to be answered.
	Accept(ctx context.Context, qp QP, params ConnParams) (ConnInfo, error)
	// Reject turns the peer away. After EINVAL, the request is still to be answered.
	Reject(privateData []byte) error

	seal.Interface
}

// The orderly ends of a connection, as [QP.Err] reports them.
var (
	// ErrDisconnected means that this end called Disconnect or Close.
	ErrDisconnected = errno.New(unix.ENOTCONN, "this end disconnected")
	// ErrPeerDisconnected means that the peer closed the connection between messages.
	ErrPeerDisconnected = errno.New(unix.ECONNRESET, "the peer disconnected")
)

// These errors are matched by the failures that a caller must tell apart from others with the same errno.
var (
	// ErrBadCRC means that an iWARP frame failed its CRC, at this end or at the peer.
	ErrBadCRC = errors.New("a frame has a bad CRC")
	// ErrRoCEPortTaken means that another program has UDP port 4791, which software RoCE needs.
	ErrRoCEPortTaken = errors.New("the UDP port of RoCEv2 is taken")
)

// A RejectError is a listener's refusal. It matches ECONNREFUSED.
type RejectError struct {
	PrivateData []byte
}

// Error leaves out the private data, whose meaning only the application knows.
func (*RejectError) Error() string { return "the peer rejected the connection" }

// Unwrap returns ECONNREFUSED.
func (*RejectError) Unwrap() error { return unix.ECONNREFUSED }
