package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/krping"
)

// sweepSteps returns the command for each size: the powers of two up to size=, and that size itself.
// A bad command is the only step, so that it is refused as it would be without --sweep.
func sweepSteps(args []string) (steps [][]string, err error) {
	options, defaults := strings.Join(args, ","), "size=8M,count=1000,"
	for token := range strings.SplitSeq(options, ",") {
		if name, _, _ := strings.Cut(token, "="); strings.EqualFold(strings.TrimSpace(name), "duration") {
			defaults = "size=8M,"
		}
	}
	test, bad := krping.Parse(defaults + options) // a later option replaces an earlier one
	if bad != nil {
		return [][]string{args}, nil //nolint:nilerr // the session reports it
	}
	if test.Status().Role != krping.Client {
		return nil, errors.New("--sweep is for a client: give its server the persist option")
	}
	largest := test.Status().Size
	for size := 1; size < 2*largest; size *= 2 {
		steps = append(steps, []string{fmt.Sprintf("%s%s,size=%d", strings.TrimPrefix(defaults, "size=8M,"), options, min(size, largest))})
	}
	return steps, nil
}
