package fabric

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestProgressInALogHasFewLinesAndTheTimeLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		m := Meter{To: &log}
		for done := range 100 {
			m.Show("testing", done, 100)
			time.Sleep(100 * time.Millisecond)
		}
		m.Show("examining", 0, 0)
		m.Clear()
		testenv.Equal(t, "log", log.String(), "testing: 10 of 100, about 9s left\ntesting: 60 of 100, about 4s left\nexamining\n")
	})
}
