//go:build ibverbs && lab

package ibverbs

import (
	"fmt"
	"os"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// The model NIC logs the source port that rdma-core's own mapping gives for the flow label of each QP.
func TestTheDriverGetsTheFlowThatIsReported(t *testing.T) {
	d, addr := guestDevice(t)
	if os.Getenv("MODELNIC_TRACE") == "" || d.info.Transport != verbs.RoCE {
		t.Skip("only the model of a RoCE NIC logs its flows")
	}
	const tos = 26 << 2
	for _, port := range []uint16{verbs.FirstFlowPort, verbs.FirstFlowPort + 1, 0xffff} {
		active, passive := connectPair(t, d, addr, verbs.ConnParams{SourcePort: port, TOS: new(uint8(tos))})
		trace, err := os.ReadFile(os.Getenv("MODELNIC_TRACE"))
		testenv.Must(t, err)
		const line = "flow of qp %d: port=%d class=%d\n"
		testenv.Contains(t, string(trace), fmt.Sprintf(line, active.number, port, tos))
		for _, end := range []connectedEnd{active, passive} {
			if path := end.info.Path; d.followsFlowLabel {
				testenv.Contains(t, string(trace), fmt.Sprintf(line, end.number, path.SourcePort, path.TOS))
			} else {
				testenv.Equal(t, "the source port of a driver that chooses its own", path.SourcePort, 0)
			}
		}
	}
}
