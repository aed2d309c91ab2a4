package mesh

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// servers has one session for each family that the peers have. They have no name, or a peer's fault would show in this node's series.
type servers struct {
	host     tool.Host
	port     uint16
	sessions [2]*session.Session
	started  [2]time.Time
}

// restartPause keeps a server that cannot listen from filling the log.
const restartPause = 10 * time.Second

// keep starts those that are needed and do not run.
func (s *servers) keep(ctx context.Context, targets []target) (err error) {
	needs6 := slices.ContainsFunc(targets, func(t target) bool { return t.addr.Is6() })
	needs4 := !needs6 || slices.ContainsFunc(targets, func(t target) bool { return t.addr.Is4() })
	for i, isNeeded := range []bool{needs4, needs6} {
		if old := s.sessions[i]; old != nil && !old.Progress().State.IsFinal() {
			continue
		}
		if isNeeded && time.Since(s.started[i]) >= restartPause {
			program, _ := tool.Named(tool.KrpingName)
			line := fmt.Sprintf("server,persist,addr=%s,port=%d", []string{"0.0.0.0", "::"}[i], s.port)
			s.sessions[i], s.started[i] = s.host.Parse(program, line, session.Self()).Start(), time.Now()
			err = errors.Join(err, s.sessions[i].Wait(ctx, true))
		}
	}
	return err
}
