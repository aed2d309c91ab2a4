package dapltest

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
)

// A server gives each client a goroutine and a session, so that none can hold up or end another.
type server struct {
	*job
	quota quota
	// stop ends when the user wants the server to, and quit makes it take no more clients.
	stop context.Context
	quit context.CancelCauseFunc
	// closed is closed once the server has freed its ports.
	closed chan struct{}
	// arrived ends the time that --wait limits.
	arrived func() bool

	// listeners has what the clients share, and is freed by the last of its holders: the server and
	// each client session. That is a client session only if it was abandoned, and has outlived the server.
	listeners dapl.Scope
	holders   atomic.Int32
}

var errQuit = errors.New("a client said quit")

func (j *job) serve(ctx context.Context) (err error) {
	j.Update(func(p *session.Progress) { p.Role = "server" })
	if j.qos != 0 {
		return errno.New(unix.EOPNOTSUPP, "no adapter has a quality of service but BE")
	}
	open, quit := context.WithCancelCause(ctx)
	defer quit(nil)
	s := &server{job: j, quota: quota{controlPort: j.port}, stop: ctx, quit: quit, closed: make(chan struct{})}
	s.holders.Add(1)
	defer s.release(&err)
	listeners, err := s.openListeners()
	if err != nil {
		return err
	}
	waiting, cancel := j.UntilFirstClient(ctx, netip.AddrPort{})
	defer cancel()
	s.arrived = context.AfterFunc(waiting, func() { quit(context.Cause(waiting)) })

	j.Meter.StartClock()
	j.Session.Ready()
	var serving sync.WaitGroup
	for _, l := range listeners {
		serving.Go(func() { quit(errno.Catch(func() error { return s.receive(open, l) })) })
	}
	serving.Wait()
	close(s.closed)
	ending := context.Cause(open)
	if errors.Is(ending, errQuit) {
		ending = nil
	}
	err = j.clients.Wait(ctx, ending)
	j.Meter.StopClock()
	j.Printf("DT_cs_Server (%s):  Exiting.", j.Progress().Adapter)
	return err
}

func (s *server) release(result *error) {
	if s.holders.Add(-1) == 0 {
		s.listeners.Close(result)
	}
}

// openListeners listens on the adapter that -D names, or else on every default one.
func (s *server) openListeners() ([]*adapterListener, error) {
	names, err := s.AdapterNames(s.adapter, netip.IPv4Unspecified())
	if err != nil {
		return nil, err
	}
	var listeners []*adapterListener
	var devices []string
	for _, name := range names {
		l := new(adapterListener)
		if err := l.open(s, &s.listeners, name); err != nil {
			return nil, err
		}
		listeners = append(listeners, l)
		if !slices.Contains(devices, l.info.Device) {
			devices = append(devices, l.info.Device)
		}
	}
	local := listeners[0].info.Addrs[0]
	if len(listeners) > 1 {
		local = netip.IPv4Unspecified()
	}
	s.Update(func(p *session.Progress) {
		p.State, p.Local = session.Listening, netip.AddrPortFrom(local, uint16(s.port))
		p.Adapter, p.Device = strings.Join(names, "+"), strings.Join(devices, "+")
	})
	return listeners, nil
}

// receive takes the clients of one adapter until the server closes, or the adapter fails.
func (s *server) receive(open context.Context, l *adapterListener) error {
	for {
		s.Printf("Dapltest: Service Point Ready - %s", l.info.Name)
		event, err := l.requests.Next(open)
		if err != nil {
			return cmp.Or(l.listening.Free(), err)
		}
		s.arrived()
		c := &clientSession{Run: dapl.Run{Env: s.Env, Options: s.Options, Debug: s.Debug}, server: s, adapterListener: l, cr: event.CR}
		c.admit()
		s.clients.Go(s.stop, func() error { return s.runChild(c) })
	}
}

// runChild runs the session of one client, and adds its figures to the server's.
func (s *server) runChild(c *clientSession) error {
	s.holders.Add(1)
	err := s.Session.RunChild(s.stop, clientRunner{c})
	if !c.begun.Swap(true) { // its session was refused
		c.free(&err)
	}
	s.Meter.AddTest(c.Meter.Figures())
	return err
}
