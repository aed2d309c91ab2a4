package dapltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

	clients      sync.WaitGroup
	firstFailure error // guarded by the Meter
}

var errQuit = errors.New("a client said quit")

func (j *job) serve(ctx context.Context) (err error) {
	j.Update(func(p *session.Progress) { p.Role, p.Clients = "server", new(session.Clients) })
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
	waiting, cancel := j.UntilFirstClient(ctx)
	defer cancel()
	s.arrived = context.AfterFunc(waiting, func() { quit(context.Cause(waiting)) })

	j.StartClock()
	j.Session.Ready()
	var serving sync.WaitGroup
	for _, d := range listeners {
		serving.Go(func() { quit(errno.Catch(func() error { return s.receive(open, d) })) })
	}
	serving.Wait()
	close(s.closed)
	s.clients.Wait()
	j.StopClock()
	j.Printf("DT_cs_Server (%s):  Exiting.", j.Progress().Adapter)
	return s.verdict(context.Cause(open))
}

func (s *server) release(result *error) {
	if s.holders.Add(-1) == 0 {
		s.listeners.Close(result)
	}
}

func (s *server) verdict(ending error) error {
	if c := s.Progress().Clients; c.Failed > 0 {
		return fmt.Errorf("%d of %d clients failed, the first so: %w", c.Failed, c.Passed+c.Failed+c.Stopped, s.firstFailure)
	}
	if errors.Is(ending, errQuit) || errors.Is(ending, context.Cause(s.stop)) {
		return nil
	}
	return ending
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
		d := new(adapterListener)
		if err := d.open(s, &s.listeners, name); err != nil {
			return nil, err
		}
		listeners = append(listeners, d)
		if !slices.Contains(devices, d.info.Device) {
			devices = append(devices, d.info.Device)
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
func (s *server) receive(open context.Context, d *adapterListener) error {
	for {
		s.Printf("Dapltest: Service Point Ready - %s", d.info.Name)
		event, err := d.requests.Next(open)
		if err != nil {
			return cmp.Or(d.listening.Free(), err)
		}
		s.arrived()
		v := &clientSession{Run: dapl.Run{Env: s.Env, Options: s.Options, Debug: s.Debug}, server: s, adapterListener: d, cr: event.CR}
		v.admit()
		s.clients.Go(func() { s.runChild(v) })
	}
}

// runChild adds a client's figures and verdict to the server's.
func (s *server) runChild(v *clientSession) {
	s.holders.Add(1)
	result, err := s.Session.RunChild(s.stop, clientRunner{v})
	if !v.begun.Swap(true) { // its session was refused
		v.free(&err)
	}
	s.Count(v.Total())
	s.Packets.Add(result.Transport)
	s.Update(func(p *session.Progress) {
		switch result.State {
		case session.Passed:
			p.Clients.Passed++
		case session.Stopped:
			p.Clients.Stopped++
		default:
			p.Clients.Failed++
			s.firstFailure = cmp.Or(s.firstFailure, err)
		}
	})
}
