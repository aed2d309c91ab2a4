package dtest

import (
	"fmt"
	"os"
	"strings"
	"time"
	"unsafe"

	"github.com/krpingd/krpingd/internal/base/stats"
)

// output prints either Debian's lines or, under -v, those of 2006. Each starts with the process ID.
type output struct {
	printf  func(format string, args ...any)
	tracing bool
	// held keeps lines back while holding.
	holding bool
	held    []string
}

func (o *output) always(format string, args ...any) {
	line := fmt.Sprintf("%d %s", os.Getpid(), fmt.Sprintf(format, args...))
	if o.holding {
		o.held = append(o.held, line)
	} else {
		o.printf("%s", line)
	}
}

// say is for a line that only Debian's has.
func (o *output) say(format string, args ...any) {
	if !o.tracing {
		o.always(format, args...)
	}
}

// trace is for a line that only the 2006 one has.
func (o *output) trace(format string, args ...any) {
	if o.tracing {
		o.always(format, args...)
	}
}

// row is for a line of a report.
func (o *output) row(format string, args ...any) {
	o.printf("%d: %s", os.Getpid(), fmt.Sprintf(format, args...))
}

// release prints the held lines, after first if that is not empty.
func (o *output) release(first string) {
	o.holding = false
	if first != "" {
		o.trace("%s", first)
	}
	for _, line := range o.held {
		o.printf("%s", line)
	}
	o.held = nil
}

func address[T any](object *T) string { return fmt.Sprintf("%#x", uintptr(unsafe.Pointer(object))) }

// times is what the reports show.
type times struct {
	open, close, pzCreate, pzFree                            time.Duration
	lmrCreate, lmrFree, evdCreate, evdFree, epCreate, epFree time.Duration
	connecting, writing, pinging                             measure
	reads                                                    []measure
}

// A measure is a time, and the number of polls in it that found nothing.
type measure struct {
	took  time.Duration
	polls int
}

// timed adds the time of a call to total.
func timed(total *time.Duration, call func() error) error {
	start := time.Now()
	defer func() { *total += time.Since(start) }()
	return call()
}

func (t *test) measure(m *measure, call func() error) error {
	polls := func() int { return t.link.Receives.EmptyPolls + t.link.Requests.EmptyPolls + t.link.Conn.EmptyPolls }
	before := polls()
	defer func() { m.polls += polls() - before }()
	return timed(&m.took, call)
}

// reportRounds gives half of a round as the latency, as Debian's does.
func (t *test) reportRounds(what string, rounds, size int, took time.Duration) {
	latency := stats.Microseconds(took) / float64(2*rounds)
	t.row("%s PingPong: (%d x %d) Total %6.2f us: latency %3.2f us, BW %4.2f MB/s", what, rounds, size, stats.Microseconds(took), latency, float64(size)/latency)
}

func (t *test) report() {
	if t.verbose {
		t.report2006()
		return
	}
	if t.pinging.took > 0 {
		t.reportRounds("Message", pings, t.size, t.pinging.took)
	}
	if direction, writes := "bi", 2*int64(t.burst); t.writing.took > 0 && t.writes() {
		if t.oneWay {
			direction, writes = "uni", int64(t.burst)
		}
		each := stats.Microseconds(t.writing.took) / float64(writes)
		t.row("RDMA write (%s-direction): Total=%6.2f usec, itime=%6.2f us, poll=%d, %d x %d, %4.2f MB/sec",
			direction, stats.Microseconds(t.writing.took), each, t.writing.polls, writes, t.size, float64(t.size)/each)
	}
	if t.timing {
		t.reportCalls(t.open + t.close + t.pzCreate + t.pzFree)
	}
}

func (t *test) report2006() {
	t.row("DAPL Test Complete.")
	if m := t.pinging; m.took > 0 {
		t.reportBursts("Message RTT", m.took, pings, measure{m.took / pings, m.polls})
	}
	if m := t.writing; m.took > 0 && t.writes() {
		t.reportBursts("RDMA write", m.took, t.burst, measure{m.took / time.Duration(t.burst), m.polls})
	}
	t.reportCalls(0)
}

func (t *test) reportBursts(what string, total time.Duration, count int, each measure) {
	t.row("%-12s Total= %9.2f usec, %3d bursts, itime= %9.2f usec, pc=%d", what+":", stats.Microseconds(total), count, stats.Microseconds(each.took), each.polls)
}

// reportCalls adds the rows of the LMRs, the EVDs and the EP to total.
func (t *test) reportCalls(total time.Duration) {
	var reading time.Duration
	for _, read := range t.reads {
		reading += read.took
	}
	for _, read := range t.reads {
		t.reportBursts("RDMA read", reading, len(t.reads), read)
	}
	durations := []time.Duration{t.open, t.close, t.pzCreate, t.pzFree, t.lmrCreate, t.lmrFree, t.evdCreate, t.evdFree, t.epCreate, t.epFree}
	for i, name := range strings.Split("open,close,PZ create,PZ free,LMR create,LMR free,EVD create,EVD free,EP create,EP free", ",") {
		t.row("%-11s %9.2f usec", name+":", stats.Microseconds(durations[i]))
		if i >= 4 {
			total += durations[i]
		}
	}
	if t.timing && !t.isServer() {
		t.row("%-11s %9.2f usec, poll_cnt=%d", "connect:", stats.Microseconds(t.connecting.took), t.connecting.polls)
	}
	t.row("%-11s %9.2f usec", "TOTAL:", stats.Microseconds(total))
}
