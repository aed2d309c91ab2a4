package session

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
)

// A Path is how a session's connections leave this host. What is not known is left out.
type Path struct {
	Interface string `json:"interface,omitempty"`
	Port      int    `json:"port,omitempty"`
	// MTU is RDMA's path MTU, which iWARP does not have.
	MTU     int     `json:"mtu,omitempty"`
	Gbps    float64 `json:"rate_gbps,omitempty"`
	GID     string  `json:"gid,omitempty"`
	GIDType string  `json:"gid_type,omitempty"`
}

// PortCounters is how much each counter of a port has risen, for all its users together.
type PortCounters map[string]uint64

// trouble matches the names that drivers give to errors, losses and congestion.
var trouble = regexp.MustCompile(`(?i)err|drop|discard|timeout|out_?of|oos|duplicate|dup_|retr|nak|rnr|cnp|ecn|downed|icrc|overflow|overrun|malformed|stray|restart|exceeded|missing|bad_`)

// Troubles lists those that do not merely count traffic.
func (c PortCounters) Troubles() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c)), func(name string) bool { return !trouble.MatchString(name) })
}

// A portWatch keeps a session's path, and the counters that its port had at the start.
type portWatch struct {
	// tos is the type of service that the latest connection has asked for.
	tos atomic.Uint32

	mu     sync.Mutex
	path   *Path
	device verbs.Device
	// conn is the connection that the path is of, less its ports.
	conn   verbs.ConnInfo
	before PortCounters
	// rose is set once the job has returned.
	rose PortCounters
	// handshakeAt is zero if the latest connection was made by hand, since no RDMA packet has then crossed the path.
	handshakeAt time.Time
}

// Connecting is told of each connection that the session asks for. If that fails, the advice must name its traffic class.
func (s *Session) Connecting(params verbs.ConnParams) {
	if params.TOS != nil {
		s.port.tos.Store(uint32(*params.TOS))
	}
}

// Connected is told of each connection that the session makes. The path is that of the latest.
func (s *Session) Connected(device verbs.Device, conn verbs.ConnInfo) {
	w, name := &s.port, device.Info().Name
	w.mu.Lock()
	samePort := w.device != nil && w.device.Info().Name == name && w.conn.Path.Port == conn.Path.Port
	samePath := samePort && w.conn.Path == conn.Path && w.conn.Local.Addr() == conn.Local.Addr() && w.conn.Remote.Addr() == conn.Remote.Addr()
	before := w.before
	w.handshakeAt = time.Time{}
	if conn.RequestMTU != 0 || device.Info().Transport == verbs.IWARP {
		w.handshakeAt = time.Now()
	}
	w.mu.Unlock()
	if samePath {
		return
	}
	s.warnOfRoute(conn.Local.Addr(), conn.Remote.Addr())
	if !samePort {
		before = countersOf(device, conn.Path.Port)
	}
	path := pathOf(device.Info(), conn)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.path, w.device, w.conn, w.before = path, device, conn, before
}

func isKernel(device verbs.DeviceInfo) bool { return device.Provider == "ibverbs" }

func pathOf(device verbs.DeviceInfo, conn verbs.ConnInfo) *Path {
	p := &Path{Interface: conn.Path.GID.Interface, Port: conn.Path.Port, MTU: conn.Path.MTU, Gbps: conn.Path.Gbps, GIDType: conn.Path.GID.Type}
	if gid := conn.Path.GID.Addr; gid.IsValid() {
		p.GID = gid.String()
	}
	switch {
	case p.Interface != "":
	case isKernel(device): // which sends by the interface that has the address, whatever the routes say
		p.Interface = cmp.Or(route.Owners(conn.Local.Addr())...)
	default:
		p.Interface = route.Interface(conn.Local.Addr(), conn.Remote.Addr())
		p.Gbps = sysfs.InterfaceGbps(p.Interface)
	}
	return p
}

// countersOf is nil for a port that has none.
func countersOf(device verbs.Device, port int) PortCounters {
	counters := PortCounters{}
	if info := device.Info(); isKernel(info) {
		counters = sysfs.Device(info.Name).Counters(port)
	} else if ports, _ := device.Ports(); len(ports) == 1 && ports[0].Drops != nil {
		for _, c := range stats.EachDrop(ports[0].Drops) {
			counters["drops_"+c.Name] = *c.Value
		}
	}
	if len(counters) == 0 {
		return nil
	}
	return counters
}

func (w *portWatch) current() *Path {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.path
}

// sinceHandshake is 0 if the latest connection had none.
func (w *portWatch) sinceHandshake() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.handshakeAt.IsZero() {
		return 0
	}
	return time.Since(w.handshakeAt)
}

// risen is nil if that cannot be told.
func (w *portWatch) risen() PortCounters {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.rose
}

// finish reads the counters again, and lets go of the device. It is apart from risen, since a driver can hang in it.
func (w *portWatch) finish() {
	w.mu.Lock()
	device, port, before := w.device, w.conn.Path.Port, w.before
	w.device, w.conn, w.before = nil, verbs.ConnInfo{}, nil
	w.mu.Unlock()
	if before == nil {
		return
	}
	after := countersOf(device, port)
	if after == nil {
		return
	}
	risen := PortCounters{}
	for name, value := range after {
		if earlier, had := before[name]; had && value > earlier {
			risen[name] = value - earlier
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.rose = risen
}
