package cli

import (
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/verbs"
)

func progressLine(r session.Result) string {
	switch {
	case r.Clients != nil:
		return fmt.Sprintf("listening on %v: %s", r.Local, clients(r.Clients))
	case r.State == session.Listening:
		return fmt.Sprintf("listening on %v", r.Local)
	case r.State == session.Connecting && r.Peer.IsValid():
		return fmt.Sprintf("connecting to %v", r.Peer)
	case r.State == session.Connecting:
		return "starting"
	case r.Latency != nil:
		return fmt.Sprintf("%s, p50 %.2f us, p99 %.2f us", totals(r), r.Latency.P50, r.Latency.P99)
	}
	return totals(r)
}

// summary is empty for a test that never began, whose closing line says all there is.
func summary(r session.Result) string {
	if r.Seconds == 0 {
		return ""
	}
	var text strings.Builder
	where := r.Peer
	if r.Clients != nil {
		where, r.Test = r.Local, "server" // its clients may have run any test
	}
	fmt.Fprintf(&text, "--- %v %s statistics (%s) ---\n%s\n", where, r.Test, r.Device, totals(r))
	if r.Clients != nil {
		fmt.Fprintln(&text, clients(r.Clients))
	}
	if r.Test == "bw" && r.BytesPerSecond > 0 {
		text.WriteString(bandwidth(r))
	}
	if l := r.Latency; l != nil {
		fmt.Fprintf(&text, "rtt min/p50/p99/p99.9/max = %.2f/%.2f/%.2f/%.2f/%.2f us\n", l.Min, l.P50, l.P99, l.P999, l.Max)
	}
	if r.Failures > 0 {
		fmt.Fprintln(&text, count(r.Failures, "attempt"), "failed")
	}
	if r.Transport != nil {
		fmt.Fprintln(&text, transport(r.Transport))
	}
	if r.Path != nil {
		fmt.Fprintln(&text, path(r.Path))
	}
	if names := r.PortCounters.Troubles(); len(names) > 0 {
		for i, name := range names {
			names[i] += fmt.Sprint(" +", r.PortCounters[name])
		}
		fmt.Fprintln(&text, "the port's counters rose:", strings.Join(names, ", "))
	}
	return text.String()
}

func path(p *session.Path) string {
	text := fmt.Sprint("by port ", p.Port)
	if p.Interface != "" {
		text += ", interface " + p.Interface
	}
	if p.Gbps > 0 {
		text += fmt.Sprintf(", link %g Gb/s", p.Gbps)
	}
	if p.MTU > 0 {
		text += fmt.Sprint(", path MTU ", p.MTU)
	}
	if p.GID != "" {
		text += strings.TrimSuffix(fmt.Sprintf(", GID %s (%s)", p.GID, p.GIDType), " ()")
	}
	return text
}

// smallMessage is the size below which the cost of each message, and not the link, limits a NIC.
const smallMessage = 4096

func bandwidth(r session.Result) string {
	text := fmt.Sprintf("%.3f Gb/s, %.3f million messages a second\n", r.Gbps, float64(r.BytesPerSecond)/float64(r.Size)/1e6)
	if r.Size < smallMessage {
		text += fmt.Sprintf("With %s this measures the message rate. For the link's bandwidth, give size=64k.\n", count(r.Size, "byte"))
	}
	return text
}

// transport leaves out the kinds of trouble that there was none of.
func transport(c *verbs.PacketCounters) string {
	parts := []string{fmt.Sprintf("%s sent, %d received, %d retransmitted", count(int(c.Sent), "packet"), c.Received, c.Retransmitted)}
	for _, counter := range stats.EachPacketCounter(c)[3:] {
		if *counter.Value > 0 {
			parts = append(parts, fmt.Sprintf("%s=%d", counter.Name, *counter.Value))
		}
	}
	return strings.Join(parts, ", ")
}

func totals(r session.Result) string {
	what := count(int(r.Iterations), "iteration")
	if r.Test == "ping" && r.Clients == nil {
		what = count(int(r.Iterations), "ping")
	}
	if r.Clients == nil && r.Size > 0 {
		what += " of " + count(r.Size, "byte")
	}
	if r.QPs > 1 {
		what += fmt.Sprintf(" over %d connections", r.QPs)
	}
	what += fmt.Sprintf(" in %.3f s", r.Seconds)
	if r.Test == "fr" || r.BytesPerSecond == 0 { // A test that has confirmed no data has no rate.
		return what
	}
	return fmt.Sprintf("%s, %.2f MB/s", what, float64(r.BytesPerSecond)/1e6)
}

// clients says " failed" only if one did, since scripts grep for that.
func clients(c *stats.Clients) string {
	text := count(c.Passed, "client") + " passed"
	if c.Failed > 0 {
		text += fmt.Sprintf(", %d failed", c.Failed)
	}
	if c.Stopped > 0 {
		text += fmt.Sprintf(", %d stopped", c.Stopped)
	}
	return text
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
