//go:build ibverbs

package ibverbs

import (
	"fmt"
	"math"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestEverySourcePortHasAFlowLabel(t *testing.T) {
	for port := verbs.FirstFlowPort; port <= math.MaxUint16; port++ {
		if label := flowLabelFor(uint16(port)); label == 0 || label >= 1<<20 || int(sourcePortOf(label)) != port {
			t.Fatalf("port %#x has the label %#x, which gives port %#x", port, label, sourcePortOf(label))
		}
	}
	testenv.Equal(t, "the port of a label with all its upper bits", sourcePortOf(0xfc001), 0xc03e)
}

func TestOnlyKnownDriversReportASourcePort(t *testing.T) {
	const connectX3Pro, connectX5, vendorBroadcom = 0x1007, 0x1017, 0x14e4
	for _, c := range []struct {
		vendor, part uint32
		release      []int
		want         bool
	}{
		{vendorMellanox, connectX5, []int{5, 8}, true},
		{vendorMellanox, connectX5, []int{4, 18}, false},
		{vendorMellanox, connectX3Pro, []int{6, 1}, false},
		{vendorRxe, 0, []int{5, 15}, false},
		{vendorRxe, 0, []int{6, 1}, true},
		{vendorBroadcom, 0, []int{6, 1}, false},
	} {
		testenv.Equal(t, fmt.Sprintf("the answer for %+v", c), followsFlowLabel(c.vendor, c.part, c.release), c.want)
	}
}
