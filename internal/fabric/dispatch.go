package fabric

import (
	"context"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/host"
)

const (
	// A job that takes lateAfter is waiting for an answer that may never come. Nothing waits for it in turn.
	lateAfter = 700 * time.Millisecond
	// pairsPerCPU keeps hosts that share a machine from measuring its scheduler.
	pairsPerCPU = 2
	// A late job uses little CPU, so a machine may have lateFactor times as many jobs if the late ones are counted.
	lateFactor = 4
	// deferredPerEndpoint bounds the pairs that wait for a late job to a few rounds of the schedule.
	deferredPerEndpoint = 8
)

// A task is what to do with each of many pairs.
type task struct {
	// limit, unless 0, is the most at once.
	limit int
	// skips may be nil. It is asked at the last moment.
	skips func(pair) bool
	// work runs on a goroutine of its own, and what it returns on that of the run.
	work func(pair) (record func())
}

type job struct {
	pair
	started time.Time
	isLate  bool
	record  func()
}

// A dispatcher starts pairs in their order, each once both its endpoints are free.
type dispatcher struct {
	task
	jobs map[*endpoint]*job
	// onTime and late count the jobs of each kernel.
	onTime, late map[*kernel]int
	ended        chan *job
	tick         <-chan time.Time
	// deferred has pairs that a late job held up. It is bounded by room.
	deferred []pair
	room     int
	// isMakingUp says that only such pairs are left. They are in no rounds, so none waits for another.
	isMakingUp bool
}

// dispatch returns when all its work has. That is soon if ctx ends.
func (r *run) dispatch(ctx context.Context, pairs iter.Seq[pair], t task) {
	ticker := time.NewTicker(lateAfter / 4)
	defer ticker.Stop()
	if t.limit == 0 || r.Parallel != 0 && r.Parallel < t.limit {
		t.limit = r.Parallel
	}
	d := &dispatcher{task: t, jobs: make(map[*endpoint]*job), onTime: make(map[*kernel]int), late: make(map[*kernel]int),
		ended: make(chan *job), tick: ticker.C, room: deferredPerEndpoint * len(r.endpoints)}
	for ctx.Err() == nil {
		for p := range pairs {
			if ctx.Err() != nil {
				break
			}
			d.issue(p)
		}
		if len(d.deferred) == 0 {
			break
		}
		pairs, d.deferred, d.isMakingUp = slices.Values(d.deferred), nil, true
		if len(d.jobs) > 0 {
			d.wait()
		}
	}
	for len(d.jobs) > 0 {
		d.wait()
	}
}

// dispatchEach is dispatch for items of which several may have one pair. limit is as a task's.
func dispatchEach[T any](ctx context.Context, r *run, items []T, limit int, pairOf func(T) pair, work func(T) (record func())) {
	var mu sync.Mutex
	pairs, waiting := make([]pair, len(items)), make(map[pair][]T)
	for i, item := range items {
		pairs[i] = pairOf(item)
		waiting[pairs[i]] = append(waiting[pairs[i]], item)
	}
	r.dispatch(ctx, slices.Values(pairs), task{limit: limit, work: func(p pair) func() {
		mu.Lock()
		item := waiting[p][0]
		waiting[p] = waiting[p][1:]
		mu.Unlock()
		return work(item)
	}})
}

func (d *dispatcher) issue(p pair) {
	for p.isUp() && (d.skips == nil || !d.skips(p)) {
		a, b := d.jobs[p[0]], d.jobs[p[1]]
		switch {
		case (d.isNotAwaited(a) || d.isNotAwaited(b)) && len(d.deferred) < d.room:
			d.deferred = append(d.deferred, p)
			return
		case a == nil && b == nil && d.hasRoom(p):
			j := &job{pair: p, started: time.Now()}
			d.jobs[p[0]], d.jobs[p[1]] = j, j
			j.count(d.onTime, 1)
			go func() {
				j.record = d.work(p)
				d.ended <- j
			}()
			return
		}
		d.wait()
	}
}

func (d *dispatcher) isNotAwaited(j *job) bool { return j != nil && (j.isLate || d.isMakingUp) }

func (d *dispatcher) hasRoom(p pair) bool {
	for _, e := range p {
		// Jobs are also late on a machine that has too many.
		k := e.host.kernel
		most := pairsPerCPU * k.cpus
		if e.Kind == host.NIC { // A NIC runs dry if its thread waits for a CPU.
			most = k.cpus
		}
		if d.onTime[k] >= most || d.onTime[k]+d.late[k] >= lateFactor*most {
			return false
		}
	}
	return d.limit == 0 || len(d.jobs) < 2*d.limit
}

func (j *job) count(counts map[*kernel]int, change int) {
	a, b := j.pair[0].host.kernel, j.pair[1].host.kernel
	counts[a] += change
	if b != a {
		counts[b] += change
	}
}

func (d *dispatcher) wait() {
	select {
	case j := <-d.ended:
		delete(d.jobs, j.pair[0])
		delete(d.jobs, j.pair[1])
		if j.isLate {
			j.count(d.late, -1)
		} else {
			j.count(d.onTime, -1)
		}
		j.record()
	case now := <-d.tick:
		for _, j := range d.jobs {
			if !j.isLate && now.Sub(j.started) > lateAfter {
				j.isLate = true
				j.count(d.onTime, -1)
				j.count(d.late, 1)
			}
		}
	}
}
