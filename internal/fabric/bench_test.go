package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/testenv"
)

// BenchmarkMadeUp takes made-up answers through the schedule, the analysis and each report. The peak is the
// process's, so run one case at a time. $REPORTS names a folder in which to keep the reports.
func BenchmarkMadeUp(b *testing.B) {
	for _, c := range []struct {
		hosts   int
		isQuick bool
	}{{324, false}, {1024, false}, {1638, true}, {16384, true}} {
		name := fmt.Sprint(map[bool]string{false: "all", true: "quick"}[c.isQuick], c.hosts)
		b.Run(name, func(b *testing.B) {
			folder := cmp.Or(os.Getenv("REPORTS"), b.TempDir())
			for b.Loop() {
				r := (&madeUp{hosts: c.hosts, faults: []fault{
					at(inPort, finding.MTUBlackHole, 40), at(inPort, finding.Slow, 200),
					at(inGroup, finding.Blocked, 300, 301, 302, 303),
				}}).mustRun(b, Options{IsQuick: c.isQuick})
				testenv.Equal(b, "findings", len(r.Findings), 3)
				testenv.Must(b, r.WriteText(io.Discard, report.Terminal{Columns: 80}))
				for ending, write := range map[string]func(io.Writer) error{".json": r.WriteJSON, ".html": r.WriteHTML, ".xml": r.WriteJUnit} {
					file, err := os.Create(filepath.Join(folder, name+ending))
					testenv.Must(b, err)
					testenv.Must(b, errors.Join(write(file), file.Close()))
				}
			}
			var usage unix.Rusage
			testenv.Must(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
			b.ReportMetric(float64(usage.Maxrss>>10), "peak-MiB")
		})
	}
}
