package mesh

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// servers has one session for each address family that the peers have. Other tests may use these servers too.
// The sessions have no name, because a peer's fault would otherwise show in the series of this node.
type servers struct {
	host     tool.Host
	port     uint16
	families [2]server
}

type server struct {
	session *session.Session
	// failure is why the server could not be started, and retryAt is when that is tried again.
	failure error
	retryAt time.Time
}

// retryPause keeps a server that cannot listen from filling the log.
const retryPause = 10 * time.Second

// keep starts each server that is needed and does not run, including a server that somebody has stopped.
// It returns why any of them does not listen.
func (all *servers) keep(ctx context.Context, targets []target, restarted func()) (err error) {
	needs6 := slices.ContainsFunc(targets, func(t target) bool { return t.addr.Is6() && !t.isByLID })
	needs4 := !needs6 || slices.ContainsFunc(targets, func(t target) bool { return t.addr.Is4() })
	for i, addr := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		s := &all.families[i]
		if isNeeded := addr.Is4() && needs4 || addr.Is6() && needs6; !isNeeded || s.session != nil && !s.session.Progress().State.IsFinal() {
			continue
		}
		if time.Now().After(s.retryAt) {
			hadRun := s.session != nil && s.failure == nil
			s.start(ctx, all.host, netip.AddrPortFrom(addr, all.port))
			if hadRun && s.failure == nil {
				restarted()
			}
		}
		err = errors.Join(err, s.failure)
	}
	return err
}

func (s *server) start(ctx context.Context, host tool.Host, at netip.AddrPort) {
	s.session = host.StartServer(at)
	s.failure = s.session.Wait(ctx, true)
	if s.failure != nil {
		s.retryAt = time.Now().Add(retryPause)
	}
}
