package kdapl

import (
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

// Whatever comes before a good line, that line counts.
func FuzzDatConf(f *testing.F) {
	f.Add(line("a", "nic0 2") + "# comment\r\n")
	f.Add("\ufeff\"b \\\" c\"\tk1.1 threadsafe nondefault lib x.1.2 \"127.0.0.2\" \"\" # more")
	f.Add(`c u2.0 threadsafe default lib x.1.2 "open`)
	f.Fuzz(func(t *testing.T, conf string) {
		r := registryOf(newNIC("nic0", nil))
		for _, problem := range r.Load("dat.conf", strings.NewReader("\n"+conf+"\n"+line("the-last", "nic0 2"))) {
			if !strings.HasPrefix(problem.Error(), "dat.conf:") {
				t.Fatalf("%q does not say where", problem)
			}
		}
		if !strings.Contains(conf, "the-last") && len(conf) < 1<<20/2 {
			testenv.Contains(t, listing(r), "the-last nic0 2")
		}
		r.Load("dat.conf", strings.NewReader(conf)) // which may be UTF-16
		_ = r.Add(conf)
	})
}
