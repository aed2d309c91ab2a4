package fabric

import (
	"github.com/krpingd/krpingd/internal/fabric/report"
)

// A portID is the same from run to run, whichever hosts and networks were given.
type portID struct{ host, netdev string }

func (e *endpoint) portID() portID { return portID{e.host.name, e.Interface} }

// A baseline is an earlier report. The zero value expects nothing.
type baseline struct {
	endpoints  map[portID]*report.Endpoint
	directions map[[2]*report.Endpoint]figures
	// portsOf has the endpoints of each host.
	portsOf map[string][]*report.Endpoint
}

func newBaseline(earlier *report.Report) (b baseline) {
	if earlier == nil {
		return b
	}
	b = baseline{make(map[portID]*report.Endpoint), make(map[[2]*report.Endpoint]figures, len(earlier.Pairs)), make(map[string][]*report.Endpoint)}
	named := make(map[string]*report.Endpoint)
	for i := range earlier.Endpoints {
		e := &earlier.Endpoints[i]
		b.endpoints[portID{e.Host, e.Interface}], named[e.Name] = e, e
		b.portsOf[e.Host] = append(b.portsOf[e.Host], e)
	}
	for _, p := range earlier.Pairs {
		if p.Gbps > 0 {
			b.directions[[2]*report.Endpoint{named[p.From], named[p.To]}] = figures{p.LatencyUS, p.Gbps}
		}
	}
	return b
}

// of returns what the baseline has of an endpoint, if it was tested with the same device.
func (b baseline) of(e *endpoint) *report.Endpoint {
	if earlier := b.endpoints[e.portID()]; earlier != nil && earlier.Device == e.Device {
		return earlier
	}
	return nil
}

// expects takes the worst of the direction's own figures and the medians of its ends, so that one lucky figure sets no standard.
func (b baseline) expects(from, to *endpoint) figures {
	if b.endpoints == nil {
		return figures{}
	}
	near, far := b.of(from), b.of(to)
	if near == nil || far == nil || near.Gbps == 0 || far.Gbps == 0 {
		return figures{}
	}
	f := figures{max(near.LatencyUS, far.LatencyUS), min(near.Gbps, far.Gbps)}
	if own, isKnown := b.directions[[2]*report.Endpoint{near, far}]; isKnown {
		f = figures{max(f.latencyUS, own.latencyUS), min(f.gbps, own.gbps)}
	}
	return f
}
