package locate

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// flows returns count flows of 1,000 packets that all cross the parts.
func flows(count, lost int, parts ...Part) []Flow {
	f := Flow{Sent: 1000, Lost: lost}
	for _, part := range parts {
		f.Crossings = append(f.Crossings, Crossing{part, 1})
	}
	return slices.Repeat([]Flow{f}, count)
}

func TestFind(t *testing.T) {
	for name, c := range map[string]struct {
		flows [][]Flow
		want  string
	}{
		"one lost packet":            {[][]Flow{flows(1, 1, 0, 1), flows(9, 0, 0, 1)}, ""},
		"healthy flows clear a part": {[][]Flow{flows(4, 10, 0, 1), flows(4, 0, 0, 2)}, "1: 1% of 100% [];"},
		"the same flows":             {[][]Flow{flows(4, 1000, 0, 1)}, "0: 100% of 100% [1];"},
		"some flows of a part":       {[][]Flow{flows(5, 1000, 0), flows(15, 0, 0)}, "0: 100% of 25% [];"},
		"a fault behind another": {[][]Flow{flows(8, 10, 0, 2), flows(8, 30, 0, 1), flows(8, 20, 1, 2), flows(8, 0, 2)},
			"0: 1% of 100% [];1: 2% of 100% [];"},
		"two links, and not their switch": {[][]Flow{flows(8, 10, 0, 1), flows(8, 10, 0, 2), flows(4, 0, 0, 3)},
			"1: 1% of 100% [];2: 1% of 100% [];"},
		"a switch, and not all of its links": {[][]Flow{flows(8, 10, 0, 1), flows(8, 10, 0, 2), flows(8, 10, 0, 3)}, "0: 1% of 100% [];"},
	} {
		var got strings.Builder
		for _, f := range Find(Evidence{Flows: slices.Concat(c.flows...), Costs: slices.Repeat([]Cost{{12, 22}}, 4), Background: 2e-5}) {
			fmt.Fprintf(&got, "%d: %v%% of %v%% %v;", f.Part, math.Round(100*f.Rate), math.Round(100*f.Share), f.Rivals)
		}
		testenv.Equal(t, name, got.String(), c.want)
	}
}
