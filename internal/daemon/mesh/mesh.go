// Package mesh keeps a standing probe from this node to each of its peers, and the series that tell how they fare.
//
// One goroutine follows the source (source.go), and chooses the peers (peers.go, ring.go) and this node's ports (ports.go).
// It tells the peers about these ports (card.go, desk.go), asks for theirs (directory.go), and pairs them (pair.go).
// It keeps the servers (server.go, lidservers.go) and a watch for each pair (watch.go) running.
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
	// Classes has the traffic classes that the user has named.
	Classes []host.Class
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
	// memlock is the limit of locked memory, or nil if there is none.
	memlock *uint64

	// These belong to the goroutine that refreshes.
	source     *source
	chooser    chooser
	servers    servers
	ports      ports
	lidServers lidServers
	desk       desk

	mu sync.Mutex
	// state is replaced, and never changed.
	state state
}

// state is what the last refresh has left.
type state struct {
	// self is this node's entry, or its host name if it has none.
	self string
	// host is the name by which an operator knows this node.
	host   string
	listed int
	// sourceError is why the last good list is in use.
	sourceError error
	readAt      time.Time
	// portError is why this node has no port to probe from.
	portError error
	// serverError is why a server does not listen.
	serverError error
	// deskError is why the peers cannot ask for this node's ports, and silent has the peers that have not told theirs.
	deskError error
	silent    []silentPeer
	// watches are in the first class, and classWatches in the further classes. longWatches make the long Reads.
	watches, classWatches, longWatches []*watch
	ports                              []ownPort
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
		chooser:    chooser{networks: options.Networks, answers: make(map[string]answer)},
		lidServers: make(lidServers), desk: desk{port: deskPort(options.Port)},
		servers: servers{host: tools, port: options.Port}, ports: ports{inUse: make(map[string]host.Endpoint)},
	}
	m.memlock = host.Take(tools.Devices).Memlock
	m.chooser.directory = directory{port: m.desk.port, records: make(map[string]*record)}
	if err := m.refresh(life); err != nil {
		m.Close()
		return nil, fmt.Errorf("the mesh cannot listen (--mesh-port sets its port): %w", err)
	}
	m.workers.Go(func() {
		for timeout.Sleep(life, refreshEvery) == nil {
			_ = m.refresh(life) // The session of a server logs its own failure, and Status shows it.
		}
	})
	m.workers.Go(func() { m.tryNewFlows(life) })
	if options.BandwidthEvery > 0 {
		m.workers.Go(func() { m.measureBandwidth(life) })
	}
	return m, nil
}

// Close ends the probes. The server ends with the other sessions.
func (m *Mesh) Close() {
	m.stop()
	m.workers.Wait()
	for _, s := range m.lidServers {
		s.close()
	}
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
	now := state{listed: len(entries), readAt: time.Now()}
	m.chooser.follow(ctx, entries, ownSubnets())
	m.ports.refresh(m.prober.Devices, m.options.Networks)
	lidError := m.lidServers.keep(ctx, m.prober, m.ports.list())
	own := m.ownCard()
	m.desk.card.Store(own)
	now.self, now.host, now.portError = own.Self, own.hostName(own.Self), m.ports.lack
	now.deskError = m.desk.keepOpen(ctx, &m.workers)
	if now.deskError != nil && old.deskError == nil {
		m.say(zerolog.WarnLevel, "the peers cannot ask for this node's ports: %v", now.deskError)
	}
	m.chooser.directory.troubled, m.chooser.directory.ownPorts = troubledPeers(old.watches), len(own.Ports)
	peers := m.chooser.choose(ctx, m.ports.isSoftware())
	sourceError = cmp.Or(sourceError, m.chooser.staleAddress())
	now.sourceError, now.silent = sourceError, m.silentPeers(peers)
	m.ports.followRoutes(peers)
	targets := m.ports.targets(peers)
	further := addClasses(targets, m.options.Classes, m.ports.snapshot.Classes)
	now.ports = m.ownPorts(own, targets)
	var listenError error
	if now.portError == nil {
		listenError = m.servers.keep(ctx, targets, func() { m.say(zerolog.WarnLevel, "its server had ended, and has been started again") })
	} else if fmt.Sprint(now.portError) != fmt.Sprint(old.portError) {
		m.say(zerolog.WarnLevel, "waiting for a NIC, and probing nothing until there is one: %v", now.portError)
	}
	now.serverError = errors.Join(listenError, lidError)
	now.watches, now.classWatches = m.reconcile(ctx, old.watches, targets), m.reconcile(ctx, old.classWatches, further)
	now.longWatches = m.reconcile(ctx, old.longWatches, longReads(targets, len(now.ports), m.memlock))

	switch {
	case errors.Is(sourceError, errSettling): // Every change of the list begins in this state.
	case sourceError != nil && fmt.Sprint(sourceError) != fmt.Sprint(old.sourceError):
		m.say(zerolog.WarnLevel, "keeping the last good list, of %d hosts: %v", len(entries), sourceError)
	case sourceError != nil || now.portError != nil:
	case old.sourceError != nil || now.listed != old.listed || !slices.Equal(now.watches, old.watches):
		m.say(zerolog.InfoLevel, "%s lists %d hosts, and %s probes %d of them", m.options.Source, len(entries), now.self, len(peers))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state = now
	return listenError
}

// troubledPeers returns the peers of which a probe is down. Such a peer may have restarted, or changed an address.
func troubledPeers(watches []*watch) map[string]bool {
	troubled := make(map[string]bool)
	for _, w := range watches {
		w.mu.Lock()
		if w.failure != nil {
			troubled[w.target.seat] = true
		}
		w.mu.Unlock()
	}
	return troubled
}

// A silentPeer has never told its ports.
type silentPeer struct {
	entry string
	why   error
}

func (m *Mesh) silentPeers(peers []peer) (silent []silentPeer) {
	for _, p := range peers {
		if why := m.chooser.directory.errorOf(p.entry); why != nil && p.card == nil {
			silent = append(silent, silentPeer{p.entry, why})
		}
	}
	return silent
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
