package fabric

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/testenv"
)

// These run on the clock of synctest, where a direction takes exactly wayTime.
const wayTime = 100 * time.Millisecond

func timed(m *madeUp) *madeUp {
	m.measure = func(_, _ int, _ Test, f *Figures) error {
		if f.Error != "" {
			time.Sleep(time.Second - wayTime)
		}
		time.Sleep(wayTime)
		return nil
	}
	return m
}

func TestEndpointsTakeAsManyRounds(t *testing.T) {
	for parallel, rounds := range map[int]int{0: 31, 4: 31 * 4, 1: 31 * 16} {
		synctest.Test(t, func(t *testing.T) {
			r := timed(&madeUp{hosts: 32}).mustRun(t, Options{Parallel: parallel})
			testenv.Equal(t, "seconds", r.Seconds, stats.Round((time.Duration(rounds) * 2 * wayTime).Seconds()))
		})
	}
}

func TestADeadPortHoldsUpNoOtherPair(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := timed(&madeUp{hosts: 64, faults: []fault{at(inPort, finding.Blocked, 9)}}).mustRun(t, Options{})
		testenv.Equal(t, "findings", named(r), "blocked node10")
		// 12.6 s are the healthy rounds. A partner that waited for it has rounds to make up, and then comes one retest.
		if r.Seconds > 12.6+5 {
			t.Errorf("it took %v s", r.Seconds)
		}
	})
}

func TestHostsThatAreLateHoldUpNobodyAndAreTested(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := timed(&madeUp{hosts: 8, faults: []fault{at(inAgent, finding.Unreachable, 7)}})
		m.prepare()
		options := Options{Progress: func(string, int, int) {}}
		for host := range m.hosts {
			options.Hosts = append(options.Hosts, hostName(host))
			if host < 6 {
				m.arrivals <- m.arrival(host)
			}
		}
		go func() {
			time.Sleep(10 * time.Second)
			m.mu.Lock()
			defer m.mu.Unlock()
			if m.measured != 6*5 {
				t.Errorf("%d directions were tested in the meantime", m.measured)
			}
			m.arrivals <- m.arrival(6)
			m.arrivals <- m.arrival(7)
		}()
		r, err := Run(t.Context(), m, options)
		testenv.Must(t, err)
		testenv.Equal(t, "findings", named(r), "unreachable node08")
		testenv.Equal(t, "directions that passed", countOf(r, report.Passed), 7*6)
	})
}
