package doctor

import (
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestFlowsAreSampledUntilOneFailsOrTimeIsUp(t *testing.T) {
	for _, c := range []struct {
		name      string
		each      time.Duration
		bad, want int
	}{
		{name: "healthy", each: time.Millisecond, want: 32},
		{name: "a bad path after the first batch", each: time.Millisecond, bad: 12, want: 20},
		{name: "slow", each: 400 * time.Millisecond, want: 10},
	} {
		synctest.Test(t, func(t *testing.T) {
			made := 0
			round, err := sampleFlows(32, 10, func(n int) (pingRound, error) {
				batch := make(pingRound, n)
				for i := range batch {
					time.Sleep(c.each)
					made++
					if made == c.bad {
						batch[i].Failure = probe.FailureOf(unix.ETIMEDOUT)
					}
				}
				return batch, nil
			})
			testenv.Must(t, err)
			testenv.Equal(t, c.name+": the connections", len(round), c.want)
			testenv.Equal(t, c.name+": all passing", round.allPassed(), c.bad == 0)
		})
	}
}
