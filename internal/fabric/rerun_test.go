package fabric

import (
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestCureRepeatsTheRun(t *testing.T) {
	for _, c := range []struct{ args, setting, want string }{
		{"fabric --hosts n[1-4] --device roce0 --json a --html=b --tos 106", "", "krpingd fabric --hosts 'n[1-4]' --device roce0 --tos 106"},
		{"fabric --min-gbps=90% --quick --deadline 9s", "--min-gbps X", "krpingd fabric --quick --min-gbps X"},
		{"fabric --network 192.0.2.0/25 --network ::/0", "--network 192.0.2.0/26", "krpingd fabric --network 192.0.2.0/26"},
		{"fabric --hosts " + strings.Repeat("node,", 99), "--parallel 1", "krpingd fabric FLAGS --parallel 1"},
	} {
		o := Options{Args: strings.Fields(c.args)}
		testenv.Equal(t, c.args, o.rerun("", strings.Fields(c.setting)...).Command, c.want)
	}
}
