package probe

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe/bylid"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// A ServerSpec describes the far end of probes. The server listens on the network, so it takes only what the limits allow.
type ServerSpec struct {
	Device string
	// Addr may have the port 0, for any port that is free.
	Addr netip.AddrPort
	// ByLID is nil unless the server is reached without IP. Addr then has the GID of the port.
	ByLID *bylid.Route
	// MaxClients is how many probes may run at once, and MaxSize is their largest message.
	MaxClients, MaxSize int
	// MaxQPs is the most QPs of one probe. If it is 0, a probe may have one QP.
	MaxQPs int
	// ClientLimit is how long one probe may keep its place. If it is 0, the limit is 30 seconds.
	ClientLimit time.Duration
	// CountsSends makes the server keep the counts of [Server.Received].
	CountsSends bool
	// GPU, unless empty, has the buffers that those Sends go to. It is as in [Memory].
	GPU string
	// Admits, unless nil, reports whether a client's address is welcome.
	Admits func(client netip.Addr) bool
	// OnCorruption, unless nil, is told of each client whose data arrived changed.
	OnCorruption func(client netip.Addr)
}

// ServerAt returns the spec of a server at an endpoint, without its limits. port may be 0.
func ServerAt(e host.Endpoint, port uint16) ServerSpec {
	return ServerSpec{Device: e.Device, Addr: netip.AddrPortFrom(e.Addr(), port), ByLID: PathTo(Contact{}, e, host.Class{}).ByLID}
}

const (
	// serverTimeout is longer than any probe's own timeout, so that the client is the one to report a silence.
	serverTimeout = 10 * time.Second
	// clientLimit is how long one probe may keep its place at a server.
	clientLimit = 30 * time.Second
)

var (
	errNotAProbe = errors.New("this server takes only the probes of krpingd doctor and krpingd fabric")
	errFull      = errors.New("this server has as many probes as it takes")
)

// A Server answers probes until it is closed.
type Server struct {
	Contact Contact

	prober  *Prober
	spec    ServerSpec
	clients atomic.Int32
	stop    context.CancelFunc
	done    chan struct{}

	mu sync.Mutex
	// sinks has the clients that are sending a stream of Sends now, and received has the payload of those that have ended.
	sinks    map[*krping.Test]netip.Addr
	received map[netip.Addr]uint64
}

// Serve returns once the server listens. ctx limits only that wait. The caller must call Close.
func (p *Prober) Serve(ctx context.Context, spec ServerSpec) (*Server, error) {
	test, err := krping.New(krping.Config{
		Role: krping.Server, Persist: true, Addr: spec.Addr.Addr().String(), Port: spec.Addr.Port(), MemMode: krping.MR, Timeout: serverTimeout,
		GPU: spec.GPU,
	})
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	s, ready := &Server{prober: p, spec: spec, stop: stop, done: make(chan struct{})}, make(chan struct{})
	s.sinks, s.received = make(map[*krping.Test]netip.Addr), make(map[netip.Addr]uint64)
	device := opener{name: spec.Device, byLID: spec.ByLID, onListen: func(mailbox verbs.QPAddress) { s.Contact.Mailbox = mailbox }}
	go func() {
		defer close(s.done)
		err = p.runGuarded(life, test, device, func(env *krping.Env, _ *user) {
			env.Ready, env.RunClient = func() { close(ready) }, s.runClient
			open := env.GPU
			env.GPU = func(name, device string) (verbs.GPU, error) {
				opened, _ := open(name, device) // If the GPU fails, only the clients that need it fail, and they say why.
				return opened, nil
			}
		})
	}()
	select {
	case <-ready:
		s.Contact.Addr = netip.AddrPortFrom(spec.Addr.Addr(), test.Status().Local.Port())
		return s, nil
	case <-s.done:
		stop()
		return nil, err
	case <-ctx.Done():
		s.Close()
		return nil, context.Cause(ctx)
	}
}

// Done is closed once the server has ended, as it does if its device is removed.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close stops the server, and returns when its port is free.
func (s *Server) Close() {
	s.stop()
	<-s.done
}

// runClient checks a client before its test has allocated anything.
func (s *Server) runClient(ctx context.Context, client *krping.Test) error {
	asked := client.Status()
	if s.spec.Admits != nil && !s.spec.Admits(asked.Peer.Addr()) || !s.isProbe(asked) {
		return errNotAProbe
	}
	defer s.clients.Add(-1)
	if int(s.clients.Add(1)) > s.spec.MaxClients {
		return errFull
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(s.spec.ClientLimit, clientLimit))
	defer cancel()
	if s.spec.CountsSends && asked.Op == "send" {
		defer s.count(client, asked.Peer.Addr())()
	}
	err := s.prober.runGuarded(ctx, client, opener{name: s.spec.Device, byLID: s.spec.ByLID}, func(env *krping.Env, u *user) {
		env.Admit = func(request verbs.Request) verbs.Request { return guard.HandOver(request, u) }
		if asked.Op != "send" {
			env.GPU = func(string, string) (verbs.GPU, error) { return nil, nil }
		}
	})
	if err != nil && causeOf(err) == finding.Corruption && s.spec.OnCorruption != nil {
		s.spec.OnCorruption(asked.Peer.Addr())
	}
	return err
}

// isProbe reports whether a client asks for no more memory than a probe needs.
func (s *Server) isProbe(asked krping.Status) bool {
	if asked.Size < 1 || asked.Size > s.spec.MaxSize { // The size is 0 for a client that is not krpingd, which could ask for any size later.
		return false
	}
	// A validated stream takes megabytes for its slots.
	return asked.Kind != krping.Bandwidth || asked.QPs <= max(s.spec.MaxQPs, 1) && !asked.Validate
}

// count includes a client in the counts. The caller must call ended once the client's test is over.
func (s *Server) count(client *krping.Test, from netip.Addr) (ended func()) {
	const mostSenders = 1 << 16 // No cluster has more endpoints, so only strangers could fill the table.
	from = from.Unmap().WithZone("")
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sinks[client] = from
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.sinks, client)
		if _, isKnown := s.received[from]; isKnown || len(s.received) < mostSenders {
			s.received[from] += client.Status().PayloadBytes
		}
	}
}

// Received returns how many bytes of payload have arrived so far in streams of Sends, for each of the senders.
func (s *Server) Received(senders []netip.Addr) []uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	live := make(map[netip.Addr]uint64)
	for client, from := range s.sinks {
		live[from] += client.Status().PayloadBytes
	}
	counts := make([]uint64, len(senders))
	for i, from := range senders {
		from = from.Unmap().WithZone("")
		counts[i] = s.received[from] + live[from]
	}
	return counts
}
