package cli

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/session"
)

// measured is a dash for a figure that is not.
func measured(format string, figure float64) string {
	if figure == 0 {
		return "-"
	}
	return fmt.Sprintf(format, figure)
}

// WriteStatus writes a table of the live sessions, and one of the mesh's probes. A standing server's clients are only counted.
func WriteStatus(to io.Writer, status *attach.Status) error {
	clients := make(map[uint64]int)
	for _, r := range status.Sessions {
		clients[r.Parent]++
	}
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0) // whose Flush has any error
	_, _ = fmt.Fprintf(table, "process %d has %s\n", status.PID, count(clients[0], "live session"))
	if len(status.Sessions) > 0 {
		_, _ = fmt.Fprintln(table, "ID\tNAME\tTOOL\tTEST\tSTATE\tDEVICE\tADDRESS\tAGE\tITERATIONS\tP50 US\tFAILURES")
	}
	for _, r := range status.Sessions {
		if r.Parent == 0 {
			writeSession(table, r, clients[r.ID])
		}
	}
	if status.Mesh != nil {
		writeMesh(table, status.Mesh)
	}
	return table.Flush()
}

func writeSession(table io.Writer, r session.Result, clients int) {
	test, state, address, failures, p50 := strings.TrimSpace(r.Test+" "+r.Role), string(r.State), "-", r.Failures, 0.0
	if where := cmp.Or(r.Peer, r.Local); where.IsValid() {
		address = where.String()
	}
	if r.Clients != nil {
		test, state, failures = "server", state+", "+count(clients, "client"), r.Clients.Failed
	}
	if r.Latency != nil {
		p50 = r.Latency.P50
	}
	_, _ = fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\t%s\t%v\t%d\t%s\t%d\n", r.ID, escape.Line(cmp.Or(r.Name, "-")), r.Tool, test, state,
		cmp.Or(r.Device, "-"), address, time.Since(r.Started).Round(time.Second), r.Iterations, measured("%.2f", p50), failures)
}

func writeMesh(table io.Writer, m *attach.Mesh) {
	up := 0
	for _, p := range m.Probes {
		if p.IsUp {
			up++
		}
	}
	_, _ = fmt.Fprintln(table, "\n"+escape.Line(fmt.Sprintf("mesh of %s from %s: %d of %s up; this node is %s",
		count(m.Hosts, "host"), m.Source, up, count(len(m.Probes), "probe"), m.Self)))
	if m.SourceError != "" {
		_, _ = fmt.Fprintln(table, "the last good list is in use:", escape.Line(m.SourceError))
	}
	if m.DeviceError != "" {
		_, _ = fmt.Fprintln(table, "the mesh is waiting for a NIC:", escape.Line(m.DeviceError))
	}
	if m.ServerError != "" {
		_, _ = fmt.Fprintln(table, "the mesh's server does not listen:", escape.Line(m.ServerError))
	}
	writeCoverage(table, m)
	if len(m.Probes) > 0 {
		_, _ = fmt.Fprintln(table, "PEER\tDEVICE\tADDRESS\tLAST US\tGBPS\tSTATE")
	}
	for _, p := range m.Probes {
		address, state := "-", "starting"
		if p.Addr.IsValid() {
			address = p.Addr.String()
		}
		if p.IsUp {
			state = "up"
		} else if p.Cause != "" {
			state = string(p.Cause) + ": " + p.Error
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", escape.Line(p.Peer), escape.Line(p.Device), address,
			measured("%.2f", p.LatencyUS), measured("%.3g", p.Gbps), escape.Line(state))
	}
}

// writeCoverage says what the table of probes does not show: the ports that have none, the interfaces, and the further classes.
func writeCoverage(table io.Writer, m *attach.Mesh) {
	say := func(format string, args ...any) {
		_, _ = fmt.Fprintln(table, escape.Line(fmt.Sprintf(format, args...)))
	}
	if len(m.PortsWithoutProbe) > 0 {
		say("no probe uses %s: %s", count(len(m.PortsWithoutProbe), "port"), strings.Join(m.PortsWithoutProbe, ", "))
	}
	if m.DirectoryError != "" {
		say("the peers cannot ask for this node's ports: %s", m.DirectoryError)
	}
	if silent := m.SilentPeers; len(silent) > 0 {
		say("only the listed address is known for %s, such as %s: %s", count(len(silent), "peer"), silent[0].Peer, silent[0].Error)
	}
	routes := make(map[string]int)
	for _, p := range m.Probes {
		if p.IsSoftware && p.Interface != "" {
			routes[p.Device+" sends by "+p.Interface]++
		}
	}
	for _, route := range slices.Sorted(maps.Keys(routes)) {
		say("%s to %s", route, count(routes[route], "peer"))
	}
	all, answered := make(map[string]int), make(map[string]int)
	for _, p := range m.ClassProbes {
		all[p.Class]++
		if p.IsUp {
			answered[p.Class]++
		}
	}
	for _, class := range slices.Sorted(maps.Keys(all)) {
		say("class %s: %d of %s up", class, answered[class], count(all[class], "probe"))
	}
	for _, p := range m.ClassProbes {
		if p.Cause != "" {
			say("class %s: the probe of %s on %s fails: %s", p.Class, p.Peer, p.Device, p.Cause)
		}
	}
}
