package cli

import (
	"fmt"

	"github.com/krpingd/krpingd/internal/session"
)

// tableHead and tableRow are for a sweep, in the manner of perftest. Latencies are there and back.
func tableHead(r session.Result) string {
	head := fmt.Sprintf("# %s on %s to %v\n%-10s %12s", r.Test, r.Device, r.Peer, "#bytes", "#iterations")
	if r.Latency != nil {
		head += fmt.Sprintf(" %12s %12s %12s %13s %12s", "t_min[usec]", "t_p50[usec]", "t_p99[usec]", "t_p99.9[usec]", "t_max[usec]")
	}
	return head + fmt.Sprintf(" %12s %14s %12s\n", "BW[MB/sec]", "MsgRate[Mpps]", "BW[Gb/sec]")
}

func tableRow(r session.Result) string {
	row := fmt.Sprintf("%-10d %12d", r.Size, r.Iterations)
	if l := r.Latency; l != nil {
		row += fmt.Sprintf(" %12.2f %12.2f %12.2f %13.2f %12.2f", l.Min, l.P50, l.P99, l.P999, l.Max)
	}
	rate := float64(r.Iterations) / r.Seconds
	if r.Test == "bw" { // which with duplex has the server's Writes too
		rate = float64(r.BytesPerSecond) / float64(r.Size)
	}
	return row + fmt.Sprintf(" %12.2f %14.6f %12.4f\n", float64(r.BytesPerSecond)/1e6, rate/1e6, r.Gbps)
}
