package dapltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// A feature is a group of FFT cases, which check single calls with no peer.
type feature struct {
	name, title string
	cases       []fftCase
}

type fftCase struct {
	description string
	run         func(caseRun) error
}

type caseRun struct {
	*fixture
	ctx context.Context
}

// errUnsupported marks a case that cannot be tried here.
var errUnsupported = errno.New(unix.EOPNOTSUPP, "the case cannot be tried")

func featureNames() string {
	var names []string
	for _, f := range features() {
		names = append(names, f.name)
	}
	return strings.Join(names, ", ")
}

func (a *args) fftFlags() []cmdline.Flag {
	return []cmdline.Flag{{Name: "-f", Value: "FEATURE", Help: featureNames(), Set: func(name string) error {
		all := features()
		i := slices.IndexFunc(all, func(f feature) bool { return f.name == name })
		if i < 0 {
			return errors.New("use one of " + featureNames())
		}
		a.feature = &all[i]
		return nil
	}}}
}

func (a *args) readCases(words []string) error {
	if a.feature == nil {
		return errors.New("an FFT needs -f and one of " + featureNames())
	}
	count := len(a.feature.cases)
	for _, word := range words {
		digits, prefixed := strings.CutPrefix(word, "case")
		n, err := strconv.ParseUint(digits, 10, 8)
		if !prefixed || err != nil || int(n) >= count {
			return fmt.Errorf("%s has no %.80s; it has case0 to case%d", a.feature.name, word, count-1)
		}
		a.cases = append(a.cases, int(n))
	}
	for n := 0; len(words) == 0 && n < count; n++ {
		a.cases = append(a.cases, n)
	}
	return nil
}

// runCases runs them all, even after a failure. It passes if some did, and none failed.
func (j *job) runCases(ctx context.Context) error {
	adapter, err := j.startLocal()
	defer j.Meter.StopClock()
	if err != nil {
		return err
	}
	var failure, unsupported error
	stars := strings.Repeat("*", 69)
	for _, n := range j.cases {
		c := j.feature.cases[n]
		j.Printf("%s\nFunction feature: %-42s case: %d\nDescription: %s", stars, j.feature.title, n, c.description)
		err := j.runCase(ctx, adapter, c)
		named := harness.During(fmt.Sprintf("%s case %d", j.feature.name, n), err)
		switch {
		case ctx.Err() != nil:
			return cmp.Or(failure, context.Cause(ctx))
		case err == nil:
			j.Meter.Add(stats.Work{Iterations: 1})
			j.Printf("Result: PASS")
		case errors.Is(err, errUnsupported):
			unsupported = cmp.Or(unsupported, named)
			j.Printf("%s\nResult: UNSUPP", err)
		default:
			failure = cmp.Or(failure, named)
			j.Printf("%s\nResult: FAIL", err)
		}
		j.Printf("%s", stars)
	}
	if j.Meter.Figures().Iterations == 0 {
		return cmp.Or(failure, unsupported)
	}
	return failure
}

func (j *job) runCase(ctx context.Context, adapter string, c fftCase) (err error) {
	var scope dapl.Scope
	defer scope.Close(&err)
	k := &fixture{Run: &j.Run, adapter: adapter, scope: &scope}
	err = c.run(caseRun{fixture: k, ctx: ctx})
	return cmp.Or(k.err, err)
}

// gives asserts that a call was refused with a code.
func gives(want kdapl.Code, err error) error {
	if errors.Is(err, want) {
		return nil
	}
	return errno.Errorf(unix.EPROTO, "assertion: the call must give %v, and gave: %v", want, cmp.Or(err, errors.New("DAT_SUCCESS")))
}

// errorOf drops the result of a call.
func errorOf[T any](_ T, err error) error { return err }

// holds asserts something about the result of a call.
func holds(err error, ok bool, what string) error {
	if err == nil && !ok {
		return errno.New(unix.EPROTO, "assertion: "+what)
	}
	return err
}

func unsupported(why string) func(caseRun) error {
	return func(caseRun) error { return fmt.Errorf("%w: %s", errUnsupported, why) }
}
