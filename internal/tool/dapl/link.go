package dapl

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/kdapl"
)

// A Link is an EP with EVDs of its own.
type Link struct {
	EP                       *kdapl.EP
	Receives, Requests, Conn *Events
	// early is the receives to post again for another try at connecting.
	early  [][]kdapl.Segment
	parted bool
}

// CreateLink makes a link that lasts as long as the scope. attr may be nil.
func (s *Scope) CreateLink(ia *kdapl.IA, pz *kdapl.PZ, attr *kdapl.EPAttr, mode Mode) (*Link, error) {
	l := new(Link)
	if err := l.CreateDTOEvents(s, ia, attr, mode); err != nil {
		return nil, err
	}
	if err := l.CreateConnEvents(s, ia, mode); err != nil {
		return nil, err
	}
	return l, l.CreateEP(s, ia, pz, attr)
}

// CreateDTOEvents is the first step of CreateLink.
func (l *Link) CreateDTOEvents(s *Scope, ia *kdapl.IA, attr *kdapl.EPAttr, mode Mode) (err error) {
	sizes := cmp.Or(attr, new(kdapl.EPAttr))
	if l.Receives, err = s.CreateEvents(ia, max(sizes.RecvDTOs, 8), kdapl.EVDDTO, mode); err == nil {
		l.Requests, err = s.CreateEvents(ia, max(sizes.RequestDTOs, 8), kdapl.EVDDTO|kdapl.EVDRMRBind, mode)
	}
	return err
}

// CreateConnEvents is the second step of CreateLink.
func (l *Link) CreateConnEvents(s *Scope, ia *kdapl.IA, mode Mode) (err error) {
	l.Conn, err = s.CreateEvents(ia, 8, kdapl.EVDConnection, mode)
	return err
}

// CreateEP is the last step of CreateLink.
func (l *Link) CreateEP(s *Scope, ia *kdapl.IA, pz *kdapl.PZ, attr *kdapl.EPAttr) (err error) {
	l.EP, err = ia.CreateEP(kdapl.EPConfig{PZ: pz, RecvEVD: l.Receives.EVD, RequestEVD: l.Requests.EVD, ConnectEVD: l.Conn.EVD, Attr: attr})
	if err == nil {
		s.Add(l.EP.Free)
	}
	return err
}

// PostEarly posts a receive before connecting.
func (l *Link) PostEarly(local []kdapl.Segment) error {
	l.early = append(l.early, local)
	return l.EP.PostRecv(local, 0)
}

// Connect connects the link, and returns the peer's private data. It calls posted, if set, after
// each [kdapl.EP.Connect]. others has the address of the server's name in the other family, if there is one.
func (r *Run) Connect(w Watch, l *Link, params kdapl.ConnectParams, posted func(), others ...netip.Addr) (privateData []byte, err error) {
	usual := cmp.Or(params.Timeout, r.Timeout, kdapl.Forever)
	var event kdapl.Event
	err = r.RetryRefusedAt(w, append([]netip.Addr{params.Addr}, others...), func(addr netip.Addr, limit time.Duration) (refused bool, err error) {
		params.Addr, params.Timeout = addr, cmp.Or(limit, usual)
		if event.Number != 0 {
			err = l.renew(w)
		}
		if err == nil {
			err = l.EP.Connect(params)
		}
		if err != nil {
			return false, err
		}
		if posted != nil {
			posted()
		}
		if event, err = l.Conn.Next(w.Context); err != nil {
			return false, err
		}
		return event.Number == kdapl.ConnectionNonPeerRejected, errno.NormalizeUnreachable(connectionError(event))
	})
	return event.PrivateData, err
}

// renew prepares for another try, after one that flushed the receives.
func (l *Link) renew(w Watch) error {
	err := l.EP.Reset()
	for range l.early {
		_, flushErr := w.Next(l.Receives)
		err = cmp.Or(err, flushErr)
	}
	for _, local := range l.early {
		err = cmp.Or(err, l.EP.PostRecv(local, 0))
	}
	return err
}

// Established waits for the outcome of an acceptance.
func (l *Link) Established(w Watch) error {
	event, err := w.Next(l.Conn)
	if err != nil {
		return err
	}
	return connectionError(event)
}

func connectionError(event kdapl.Event) error {
	if event.Number == kdapl.ConnectionEstablished {
		return nil
	}
	return fmt.Errorf("%w (%v)", event.Err, event.Number)
}

// NoteConnected makes the link's addresses those of the session, which is now running.
func (r *Run) NoteConnected(l *Link) (kdapl.EPInfo, error) {
	info, err := l.EP.Query()
	r.Update(func(p *session.Progress) { p.State, p.Local, p.Peer = session.Running, info.Local, info.Remote })
	return info, err
}

// Send sends a message, and waits for its completion.
func (l *Link) Send(w Watch, local []kdapl.Segment) error {
	if err := l.EP.PostSend(local, 0, 0); err != nil {
		return err
	}
	return w.Complete(l.Requests)
}

// PostProbe posts a Read into sink, whose completion shows that the Writes before it have arrived,
// which their own do not. It has one byte, since a busy siw answers an empty Read wrongly.
func (l *Link) PostProbe(sink Buffer, remote kdapl.RemoteSegment) error {
	local := [...]kdapl.Segment{{LMR: sink.LMR, Length: min(remote.Length, 1)}}
	return l.EP.PostRead(local[:], remote, 0, 0)
}

// IgnorePeerClose is for the error of a last request. A peer that has all it needs may leave at once, and its
// disconnect can overtake the completion. The request is then flushed or, on siw, fails.
func (l *Link) IgnorePeerClose(err error) error {
	if errors.Is(err, unix.ECONNRESET) || errors.Is(err, errLocalEP) {
		l.parted = true
		return nil
	}
	return err
}

// Disconnect ends the connection, and waits for the transport to say that it has.
func (l *Link) Disconnect(w Watch) error {
	if err := l.EP.Disconnect(kdapl.Graceful); err != nil {
		return err
	}
	return l.Disconnected(w)
}

// Disconnected waits for the end of the connection. A reset is as good as an orderly end, since
// both ends may disconnect at once.
func (l *Link) Disconnected(w Watch) error {
	event, err := w.Next(l.Conn)
	switch {
	case errors.Is(err, unix.ETIMEDOUT):
		return fmt.Errorf("the disconnect event never came: %w", err)
	case err != nil || event.Number == kdapl.ConnectionDisconnected || l.parted:
		return err
	}
	return l.IgnorePeerClose(connectionError(event))
}
