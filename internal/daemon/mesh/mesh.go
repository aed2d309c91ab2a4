// Package mesh keeps a standing probe from this node to each of its peers, and the series that tell how they fare.
//
// One goroutine follows the source (source.go), chooses the peers (peers.go) and this node's ports (ports.go), and keeps a
// server (server.go) and a watch for each port and peer (watch.go) running. The server is an ordinary session.
// The watches are not sessions, because they come and go with the peers, and they have series of their own (series.go).
package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// DefaultPort is that of the servers.
const DefaultPort = 9999

// Options are the same on every node.
type Options struct {
	// Source is the path of a hosts file, or "dns:NAME".
	Source   string
	Port     uint16
	Networks []netip.Prefix
	// Interval is the pause of each probe. BandwidthEvery, unless 0, is the mean time between this node's bursts.
	Interval, BandwidthEvery time.Duration
}

// refreshEvery is how often the source is read.
const refreshEvery = 2 * time.Second

// maxListAge is how long a list counts as current while a refresh hangs, as on a file server that does not answer.
const maxListAge = 15 * time.Second

// A Mesh is this node's part.
type Mesh struct {
	options Options
	prober  *probe.Prober
	log     *kmsg.Log
	stop    context.CancelFunc
	workers sync.WaitGroup

	// These belong to the goroutine that refreshes.
	source  *source
	chooser chooser
	servers servers
	ports   ports

	mu sync.Mutex
	// state is replaced, and never changed.
	state state
}

// state is what the last refresh has left.
type state struct {
	// self is this node's entry, or its host name if it has none.
	self   string
	listed int
	// sourceError is why the last good list is in use.
	sourceError error
	readAt      time.Time
	// portError is why this node has no port to probe from.
	portError error
	// serverError is why a server does not listen.
	serverError error
	watches     []*watch
	ports       []host.Endpoint
}

// Start returns once the server listens and each series exists, or at once if the node must wait for a NIC.
// A hosts file must be readable then. The caller must call Close.
func Start(ctx context.Context, options Options, tools tool.Host, log *kmsg.Log) (*Mesh, error) {
	source, err := openSource(options.Source)
	if err != nil {
		return nil, err
	}
	tools.Devices = tools.Devices.NICsOnly()
	life, stop := context.WithCancel(ctx)
	m := &Mesh{
		options: options, prober: tools.Prober(session.Self()), log: log, stop: stop, source: source,
		chooser: chooser{networks: options.Networks, answers: make(map[string]answer)},
		servers: servers{host: tools, port: options.Port}, ports: ports{inUse: make(map[string]host.Endpoint)},
	}
	if err := m.refresh(life); err != nil {
		m.Close()
		return nil, fmt.Errorf("the mesh cannot listen (--mesh-port sets its port): %w", err)
	}
	m.workers.Go(func() {
		for timeout.Sleep(life, refreshEvery) == nil {
			_ = m.refresh(life) // The session of a server logs its own failure, and Status shows it.
		}
	})
	if options.BandwidthEvery > 0 {
		m.workers.Go(func() { m.measureBandwidth(life) })
	}
	return m, nil
}

// Close ends the probes. The server ends with the other sessions.
func (m *Mesh) Close() {
	m.stop()
	m.workers.Wait()
}

func (m *Mesh) say(level zerolog.Level, format string, args ...any) {
	m.log.Add(level, 0, "krpingd: mesh: "+fmt.Sprintf(format, args...))
}

func (m *Mesh) current() state {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state
}

// staleness returns why the list in use may not be the source's current one, or nil.
func (s state) staleness() error {
	if age := time.Since(s.readAt); age > maxListAge {
		return fmt.Errorf("the source has not been read for %v", age.Round(time.Second))
	}
	return s.sourceError
}

// refresh brings the probes and the servers into line with the source. Its error is a server's.
func (m *Mesh) refresh(ctx context.Context) error {
	old := m.current()
	entries, sourceError := m.source.read(ctx, m.options.Networks)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	readAt, subnets := time.Now(), ownSubnets()
	self, peers := m.chooser.choose(ctx, entries, subnets)
	sourceError = cmp.Or(sourceError, m.chooser.staleAddress())
	m.ports.refresh(m.prober.Devices, m.options.Networks, peers)
	now := state{self: self, listed: len(entries), sourceError: sourceError, readAt: readAt, portError: m.ports.lack, ports: m.ports.list()}
	targets := m.ports.targets(peers)
	if now.portError == nil {
		now.serverError = m.servers.keep(ctx, targets, func() { m.say(zerolog.WarnLevel, "its server had ended, and has been started again") })
	} else if fmt.Sprint(now.portError) != fmt.Sprint(old.portError) {
		m.say(zerolog.WarnLevel, "waiting for a NIC, and probing nothing until there is one: %v", now.portError)
	}
	now.watches = m.reconcile(ctx, old.watches, targets)

	switch {
	case errors.Is(sourceError, errSettling): // Every change of the list begins in this state.
	case sourceError != nil && fmt.Sprint(sourceError) != fmt.Sprint(old.sourceError):
		m.say(zerolog.WarnLevel, "keeping the last good list, of %d hosts: %v", len(entries), sourceError)
	case sourceError != nil || now.portError != nil:
	case old.sourceError != nil || now.listed != old.listed || !slices.Equal(now.watches, old.watches):
		m.say(zerolog.InfoLevel, "%s lists %d hosts, and %s probes %d of them", m.options.Source, len(entries), self, len(peers))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state = now
	return now.serverError
}

// reconcile leaves alone each watch whose target is as it was. A watch whose address has changed keeps its series.
func (m *Mesh) reconcile(ctx context.Context, old []*watch, targets []target) (watches []*watch) {
	running := make(map[labels]*watch)
	for _, w := range old {
		running[w.labels] = w
	}
	for _, t := range targets {
		w := running[t.labels]
		delete(running, t.labels)
		if w == nil {
			w = newWatch(m, t.labels)
		}
		w.aim(ctx, t)
		watches = append(watches, w)
	}
	for _, w := range running {
		w.stop()
	}
	return watches
}
