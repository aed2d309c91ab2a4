package krping

import "github.com/krpingd/krpingd/verbs"

// ignored has a line for each option that does nothing in this command. Such options are accepted, as the
// module accepts them, so that a script can give both ends the same string.
func (c *config) ignored() (lines []string) {
	server, kind := c.role == Server, c.kind()
	// A server that names no test may get any from its client.
	known := !server || len(c.kinds) > 0
	benchmark := kind != Ping
	for _, o := range []struct {
		applies     bool
		name, isFor string
	}{
		{server && c.retry, "retry", "a client; a server goes on after a failure with persist"},
		{server && c.source.IsValid(), "src=", "a client"},
		{server && c.duration > 0, "duration=", "a client"},
		{server && c.interval > 0, "interval=", "a client"},
		{server && c.warmup > 0, "warmup=", "a client"},
		{server && c.minGbps > 0, "min_gbps=", "a client"},
		{server && c.maxP50 > 0, "max_p50_us=", "a client"},
		{server && c.maxP99 > 0, "max_p99_us=", "a client"},
		{server && c.maxRetransmits != unset, "max_retransmits=", "a client"},
		{!server && c.persist, "persist", "a server"},
		{!server && c.steady, "steady", "a server"},
		{server && c.steady && benchmark && kind != WriteLatency, "steady", "the ping and wlat"},
		{known && c.duplex && kind != Bandwidth, "duplex", "bw"},
		{benchmark && c.serverInv, "server_inv", "the ping"},
		{benchmark && c.readInv, "read_inv", "the ping"},
		{benchmark && c.verbose, "verbose", "the ping"},
		{c.inline > 0 && (kind == ReadLatency || kind == FastRegLoop || c.op == verbs.OpRead), "inline=", "a test that writes or sends"},
		{kind == FastRegLoop && c.validate, "validate", "a test that moves data"},
	} {
		if o.applies {
			lines = append(lines, o.name+" does nothing here: it is for "+o.isFor)
		}
	}
	return lines
}
