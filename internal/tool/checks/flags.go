package checks

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/mattn/go-shellwords"
	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/verbs"
)

// DeclareClasses adds the flags --tos and --sl, which append to classes.
func DeclareClasses(flags *pflag.FlagSet, classes *[]host.Class) {
	flags.Var(classFlag{host.TOS, math.MaxUint8, classes}, string(host.TOS),
		"test the traffic class whose type-of-service byte is `N`, as 106 is for DSCP 26; it may be repeated")
	flags.Var(classFlag{host.SL, verbs.MaxServiceLevel, classes}, string(host.SL), "test the InfiniBand service level `N`; it may be repeated")
}

type classFlag struct {
	kind    host.ClassKind
	most    uint64
	classes *[]host.Class
}

func (classFlag) String() string { return "" }
func (classFlag) Type() string   { return "N" }

func (f classFlag) Set(value string) error {
	for text := range strings.SplitSeq(value, ",") {
		digits, base := text, 10
		if hex, isHex := strings.CutPrefix(strings.ToLower(text), "0x"); isHex {
			digits, base = hex, 16
		}
		n, err := strconv.ParseUint(digits, base, 64)
		if err != nil || n > f.most {
			return fmt.Errorf("that is not a number from 0 to %d", f.most)
		}
		*f.classes = host.AddClasses(*f.classes, host.Class{Kind: f.kind, Value: uint8(n)})
	}
	if own := slices.DeleteFunc(slices.Clone(*f.classes), func(c host.Class) bool { return c.Kind != f.kind }); len(own) > host.MaxClasses {
		return fmt.Errorf("at most %d classes can be tested", host.MaxClasses)
	}
	return nil
}

const strictUsage, noGPUUsage = "exit with 1 for a warning too", "leave the GPUs out, and load none of their libraries"

// minGbpsFlag is the value of --min-gbps, which is a number of Gb/s or a percentage.
type minGbpsFlag report.Bounds

func (*minGbpsFlag) String() string { return "" }
func (*minGbpsFlag) Type() string   { return "X" }

func (f *minGbpsFlag) Set(value string) error {
	number, isShare := strings.CutSuffix(value, "%")
	bound, err := strconv.ParseFloat(number, 64)
	switch {
	case err != nil || !(bound > 0) || math.IsInf(bound, 0):
		return errors.New("it must be a number above 0, or a percentage such as 90%")
	case isShare && bound > 100:
		return errors.New("no port carries more than 100% of its rate")
	case isShare:
		f.MinGbps, f.MinShare = 0, bound/100
	default:
		f.MinGbps, f.MinShare = bound, 0
	}
	return nil
}

const rshUsage = "use `COMMAND` in the place of ssh; it is run as COMMAND HOST WORDS..."

func parseRemoteShell(command string) ([]string, error) {
	parser := shellwords.NewParser()
	words, err := parser.Parse(command)
	if err != nil || len(words) == 0 || parser.Position >= 0 {
		return nil, fmt.Errorf("--rsh %q is not one command and its words: put anything more into a script", command)
	}
	return words, nil
}

// loadsFlag is the value of --load, which may be repeated.
type loadsFlag []report.Pattern

func (*loadsFlag) String() string { return "" }
func (*loadsFlag) Type() string   { return "PATTERN" }

func (f *loadsFlag) Set(value string) error {
	for name := range strings.SplitSeq(value, ",") {
		pattern := report.Pattern(name)
		if !slices.Contains(report.Patterns(), pattern) {
			return errors.New("the patterns are bisection, incast and alltoall")
		}
		if !slices.Contains(*f, pattern) {
			*f = append(*f, pattern)
		}
	}
	return nil
}

// timeFlag is a time above 0. It also takes days, for a burn-in.
type timeFlag time.Duration

func (*timeFlag) String() string { return "" }
func (*timeFlag) Type() string   { return "TIME" }

func (f *timeFlag) Set(value string) error {
	const day, longest = 24, 365 * 24 * time.Hour
	factor := timeFlag(1)
	if days, hasDays := strings.CutSuffix(value, "d"); hasDays {
		value, factor = days+"h", day
	}
	d, err := cmdline.ParseSeconds(value)
	if err != nil || d <= 0 || timeFlag(d) > timeFlag(longest)/factor {
		return errors.New("give a time above 0 and up to 365d, such as 30s, 10m, 8h or 2d")
	}
	*f = timeFlag(d) * factor
	return nil
}
