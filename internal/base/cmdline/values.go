package cmdline

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// ParseSeconds reads a time as commands give it: in seconds, or with a unit.
func ParseSeconds(text string) (time.Duration, error) {
	const most = 1e9
	s, err := strconv.ParseFloat(text, 64)
	if d, noUnit := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", ""))); err != nil && noUnit == nil && d >= 0 && d.Seconds() <= most {
		if d == 0 && strings.ContainsAny(text, "123456789") {
			d = 1
		}
		return d, nil
	}
	if err != nil || strings.Trim(text, "0123456789.eE-") != "" || s < 0 || s > most {
		return 0, errors.New("give seconds, such as 2 or 0.5, up to 1e9, or a number and us, ms, s, m or h")
	}
	// Rounding up keeps a tiny value from becoming 0, which means forever.
	return time.Duration(math.Ceil(s * float64(time.Second))), nil
}

// The B at the end of a hex number is one of its digits.
var withUnit = regexp.MustCompile(`(?i)^(0x[[:xdigit:]]+|\+?[0-9]+) ?(?:([kmg])(?:i?b|i)?|b)?$`)

// CutUnit splits a size such as 4k, 4KB or 4KiB into its number and its unit, which is a power of 1024 however it is spelt.
func CutUnit(text string) (number string, unit int) {
	parts := withUnit.FindStringSubmatch(text)
	switch {
	case parts == nil:
		return text, 1
	case parts[2] == "":
		return parts[1], 1
	}
	return parts[1], 1 << (10 + 10*strings.Index("kmg", strings.ToLower(parts[2])))
}
