package mesh

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// Without a connection manager, nothing tells a server that a watcher was killed. The server therefore ends each connection after
// lidClientLimit, and a watcher that is alive replaces its connection after about lidRenewal.
const lidRenewal, lidClientLimit = 5 * time.Minute, 15 * time.Minute

// maxLIDClients has room for every watcher in every class.
const maxLIDClients = maxPeers * host.MaxClasses

// lidServers has a server for each InfiniBand port, by the port's label. A port that has an IP address needs a server too,
// because the same port of a watcher may have none. It belongs to the goroutine that refreshes.
type lidServers map[string]*lidServer

type lidServer struct {
	// server is nil if failure is set. Starting it is tried again at retryAt.
	server  *probe.Server
	failure error
	retryAt time.Time
	// published is the contact of the latest server that has listened. It outlasts that server, so that a dead port stays watched.
	published probe.Contact
	// lid and local are what the port had when the server was started.
	lid   int
	local verbs.LocalPath
}

// keep starts each server that does not run, or whose port has a new address. It returns why any server does not listen.
func (all lidServers) keep(ctx context.Context, prober *probe.Prober, ports []host.Endpoint) (err error) {
	for _, e := range ports {
		if e.Transport != verbs.InfiniBand {
			continue
		}
		s := all[labelOf(e)]
		if s == nil || s.lid != e.LID || s.local != e.Local || s.needsRestart() {
			s.close()
			s = startLIDServer(ctx, prober, e, s.contact())
			all[labelOf(e)] = s
		}
		err = errors.Join(err, s.failure)
	}
	return err
}

func startLIDServer(ctx context.Context, prober *probe.Prober, e host.Endpoint, earlier probe.Contact) *lidServer {
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	spec := probe.ServerAt(e.WithoutIP(), 0)
	spec.MaxClients, spec.MaxSize, spec.ClientLimit = maxLIDClients, max(burst().Size, longReadSize), lidClientLimit
	s := &lidServer{published: earlier, lid: e.LID, local: e.Local, retryAt: time.Now().Add(retryPause)}
	s.server, s.failure = prober.Serve(ctx, spec)
	if s.failure != nil {
		s.failure = fmt.Errorf("%s cannot be reached by its LID: %w", labelOf(e), s.failure)
	} else {
		s.published = s.server.Contact
	}
	return s
}

func (s *lidServer) needsRestart() bool {
	if s.server == nil {
		return time.Now().After(s.retryAt)
	}
	select {
	case <-s.server.Done():
		return true
	default:
		return false
	}
}

// contact returns the zero value if no server has ever listened. The receiver may be nil.
func (s *lidServer) contact() probe.Contact {
	if s == nil {
		return probe.Contact{}
	}
	return s.published
}

// close may be called on nil.
func (s *lidServer) close() {
	if s != nil && s.server != nil {
		s.server.Close()
	}
}
