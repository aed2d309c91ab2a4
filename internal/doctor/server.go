package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// maxClients is how many pings a server takes at once. Each has less than 1 MiB.
const maxClients = 128

// servers are a listener's krping servers. One runs only while a check needs it, so that an idle listener holds
// neither a device nor UDP port 4791.
type servers struct {
	mu      sync.Mutex
	running map[serverKey]*server
}

type serverKey struct {
	device string
	addr   netip.AddrPort
}

// A server takes connections only from its askers.
type server struct {
	key     serverKey
	port    uint16
	stop    context.CancelFunc
	done    chan struct{}
	clients atomic.Int32

	mu     sync.Mutex
	askers map[netip.Addr]*askerState
}

type askerState struct {
	checks  int
	spoiled uint64
}

func (t *servers) join(ctx context.Context, device verbs.Device, addr netip.AddrPort, asker netip.Addr) (s *server, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	key := serverKey{device.Info().Name, addr}
	s = t.running[key]
	if s == nil {
		s, err = startServer(ctx, device, addr)
		if errors.Is(err, unix.EADDRINUSE) { // siw keeps a port for a while after a test
			s, err = startServer(ctx, device, netip.AddrPortFrom(addr.Addr(), 0))
		}
		if err != nil {
			return nil, err
		}
		s.key, t.running[key] = key, s
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.askers[asker] == nil {
		s.askers[asker] = new(askerState)
	}
	s.askers[asker].checks++
	return s, nil
}

func (t *servers) leave(s *server, asker netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.mu.Lock()
	s.askers[asker].checks--
	if s.askers[asker].checks == 0 {
		delete(s.askers, asker)
	}
	isUnused := len(s.askers) == 0
	s.mu.Unlock()
	if isUnused {
		s.stop()
		<-s.done
		delete(t.running, s.key)
	}
}

func startServer(ctx context.Context, device verbs.Device, addr netip.AddrPort) (*server, error) {
	test, err := krping.Parse(fmt.Sprintf("server,persist,addr=%v,port=%d,size=%d,qps=1,txdepth=16,mem_mode=mr,timeout=10", addr.Addr(), addr.Port(), burstSize))
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	s, ready := &server{stop: stop, done: make(chan struct{}), askers: make(map[netip.Addr]*askerState)}, make(chan struct{})
	env := QuietEnv(&guardedDevice{device, s})
	env.Ready, env.RunClient = func() { close(ready) }, func(ctx context.Context, client *krping.Test) error { return s.runClient(ctx, client, device) }
	var result error
	go func() {
		defer close(s.done)
		result = test.Run(life, env)
	}()
	select {
	case <-ready:
		s.port = test.Status().Local.Port()
		return s, nil
	case <-s.done:
	case <-ctx.Done():
	}
	stop()
	<-s.done
	return nil, errors.Join(result, ctx.Err())
}

func (s *server) runClient(ctx context.Context, client *krping.Test, device verbs.Device) error {
	defer s.clients.Add(-1)
	if s.clients.Add(1) > maxClients {
		return errBusy
	}
	if asked := client.Status(); asked.Kind == krping.Bandwidth && asked.Validate { // Its slots would take megabytes.
		return errors.New("the doctor's server takes no bw with validate")
	}
	ctx, cancel := context.WithTimeout(ctx, sessionLimit)
	defer cancel()
	err := client.Run(ctx, QuietEnv(device))
	s.mu.Lock()
	defer s.mu.Unlock()
	if asker := s.askers[client.Status().Peer.Addr()]; asker != nil && IsCorruption(err) {
		asker.spoiled++
	}
	return err
}

func (s *server) spoiledFor(asker netip.Addr) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.askers[asker].spoiled
}

func (s *server) expects(addr netip.Addr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.askers[addr] != nil
}

type guardedDevice struct {
	verbs.Device
	server *server
}

func (d *guardedDevice) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	listener, err := d.Device.Listen(local, options...)
	if err != nil {
		return nil, err
	}
	return &guardedListener{listener, d.server}, nil
}

type guardedListener struct {
	verbs.Listener
	server *server
}

func (l *guardedListener) Next(ctx context.Context) (verbs.Request, error) {
	for {
		request, err := l.Listener.Next(ctx)
		if err != nil || l.server.expects(request.Info().Remote.Addr()) {
			return request, err
		}
		_ = request.Reject(nil) // a stranger that has left needs none
	}
}
