package dapltest

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/stats"
)

// perfStats is what a performance client measures.
type perfStats struct {
	// took and cpu are those of the operations at full depth.
	took, cpu time.Duration
	// The rest are those of the single ones.
	latency      minMaxMean
	posts, reaps ctxSwitchStats
}

type minMaxMean struct {
	count         int
	sum, min, max time.Duration
}

// ctxSwitchStats tells the operations during which the thread kept its core from the others.
type ctxSwitchStats struct{ without, with minMaxMean }

// record takes a run of operations. Asking the kernel between them would cost more than a NIC takes for one, so the
// run's context switches are put down to its slowest.
func (f *perfStats) record(posts, wholes []time.Duration, switches int) {
	switches = min(switches, len(wholes))
	slow := time.Duration(math.MaxInt64)
	if switches > 0 {
		slow = slices.Sorted(slices.Values(wholes))[len(wholes)-switches]
	}
	for i, whole := range wholes {
		f.latency.add(whole)
		if post := posts[i]; whole >= slow {
			f.posts.with.add(post)
			f.reaps.with.add(whole - post)
		} else {
			f.posts.without.add(post)
			f.reaps.without.add(whole - post)
		}
	}
}

func (s *minMaxMean) add(d time.Duration) {
	if s.count == 0 {
		s.min = d
	}
	s.count, s.sum, s.min, s.max = s.count+1, s.sum+d, min(s.min, d), max(s.max, d)
}

func (s minMaxMean) mean() float64 { return stats.Microseconds(s.sum) / float64(s.count) }

func (s minMaxMean) String() string {
	if s.count == 0 {
		return ""
	}
	return fmt.Sprintf("    Arithmetic mean      : %.2f us\n    maximum              : %.2f us\n    minimum              : %.2f us\n",
		s.mean(), stats.Microseconds(s.max), stats.Microseconds(s.min))
}

func (b ctxSwitchStats) mean() float64 {
	return minMaxMean{count: b.without.count + b.with.count, sum: b.without.sum + b.with.sum}.mean()
}

func (b ctxSwitchStats) describe(what string) string {
	return fmt.Sprintf("    %d %s without context switches\n%v\n    %d %[2]s with context switches\n%[5]v", b.without.count, what, b.without, b.with.count, b.with)
}

func usage(who int) (u unix.Rusage) {
	_ = unix.Getrusage(who, &u) // it fails only for a bad argument
	return u
}

func processCPU() time.Duration {
	u := usage(unix.RUSAGE_SELF)
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

// A switchCount is the context switches that a thread has had.
type switchCount struct{ thread, count int }

func contextSwitches() switchCount {
	u := usage(unix.RUSAGE_THREAD)
	return switchCount{thread: unix.Gettid(), count: int(u.Nvcsw + u.Nivcsw)}
}

// since counts one if the goroutine has moved to another thread.
func (c switchCount) since(earlier switchCount) int {
	if c.thread != earlier.thread {
		return 1
	}
	return c.count - earlier.count
}

func (p *performance) report(f *perfStats) {
	mode := "blocking"
	if p.poll {
		mode = "polling"
	}
	seconds, megabytes := f.took.Seconds(), float64(p.iterations)*float64(p.op.length())/(1<<20)
	cpu := min(100, 100*f.cpu.Seconds()/seconds/float64(runtime.NumCPU()))
	operations, bandwidth := float64(p.iterations)/seconds, megabytes/seconds
	p.Printf(`------------------------- Statistics -------------------------
    Mode                 : %s
    Operation Type       : %v
    Number of Operations : %d
    Segment Size         : %d
    Number of Segments   : %d
    Pipeline Length      : %d

    Total Time           : %.2f sec
    Total Data Exchanged : %.2f MB
    CPU Utilization      : %.2f
    Operation Throughput : %.2f ops/sec
    Bandwidth            : %.2f MB/sec

Latency
%v
Time Per Post
%s
Time Per Reap
%s
NOTE: 1 MB = 1024 KB = 1048576 B`,
		mode, p.op.transfer, p.iterations, p.op.size, p.op.segments, p.pipeline, seconds, megabytes, cpu, operations, bandwidth,
		f.latency, f.posts.describe("posts"), f.reaps.describe("reaps"))
	const rule = "---------------------------------------------------------------------"
	p.Printf("%s\nraw: %v, %d, %d, %d, %d, %.2f, %.2f, %.2f, %.2f, %.2f, %.2f\n%[1]s", rule,
		p.op.transfer, p.iterations, p.op.size, p.op.segments, p.pipeline, cpu, operations, bandwidth, f.latency.mean(), f.posts.mean(), f.reaps.mean())
}
