package roce

import (
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs/verbstest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestConformance(t *testing.T) {
	verbstest.Run(t, verbstest.Target{Device: New(Config{}), Addr: testenv.NeedRoCEAddr(t), ChoosesFlows: true})
}

func TestConformanceOverIPv6(t *testing.T) {
	testenv.NeedRoCEAddr(t)
	verbstest.Run(t, verbstest.Target{Device: New(Config{}), Addr: testenv.NeedIPv6(t), ChoosesFlows: true})
}
