package hostlist

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

var (
	errTooLong  = errors.New("is too long for a name")
	errBadRange = errors.New("has a range that is not like [01-64,70], [01:16] or [a:c]")

	// Slurm writes 7 or 01-64. Ansible writes 01:16 or a:c, and may add a step.
	slurmSpan   = regexp.MustCompile(`^(\d{1,18})(?:-(\d{1,18}))?()$`)
	ansibleSpan = regexp.MustCompile(`^(\d{1,18}):(\d{1,18})(?::([1-9]\d{0,8}))?$`)
	letterSpan  = regexp.MustCompile(`^(?:[a-z]:[a-z]|[A-Z]:[A-Z])(?::([1-9]\d{0,8}))?$`)
)

// expand returns the names of a pattern such as "rack[1-2]node[01-16]", and counts them towards the limit on a list's work.
func (l *list) expand(pattern string) ([]string, error) {
	names, err := expand(pattern)
	l.named += len(names)
	switch {
	case errors.Is(err, errTooMany) || l.named > maxNamed:
		return nil, errTooMany
	case err != nil:
		return nil, fmt.Errorf("%.60q %w", pattern, err)
	}
	return names, nil
}

func expand(pattern string) ([]string, error) {
	const maxRanges = 8
	if strings.Count(pattern, "[") > maxRanges {
		return nil, errTooLong
	}
	for names := []string{""}; ; {
		head, rest, hasRange := strings.Cut(pattern, "[")
		if len(names[0])+len(head) > maxName {
			return nil, errTooLong
		}
		if !hasRange {
			return combine(names, head, []string{""}), nil
		}
		spans, rest, isClosed := strings.Cut(rest, "]")
		if !isClosed {
			return nil, errors.New("has no ] to end its range")
		}
		values, err := expandRange(spans, MaxHosts/len(names))
		if err != nil {
			return nil, err
		}
		names, pattern = combine(names, head, values), rest
	}
}

func combine(starts []string, middle string, ends []string) (names []string) {
	for _, start := range starts {
		for _, end := range ends {
			names = append(names, start+middle+end)
		}
	}
	return names
}

// expandRange takes the text between the brackets, and gives at most limit values.
func expandRange(spans string, limit int) (values []string, err error) {
	for text := range strings.SplitSeq(spans, ",") {
		s, err := parseSpan(strings.TrimSpace(text))
		if err != nil {
			return nil, err
		}
		if s.to < s.from {
			return nil, errors.New("has a range that ends below its start")
		}
		if (s.to-s.from)/s.step >= int64(limit-len(values)) {
			return nil, errTooMany
		}
		for n := s.from; n <= s.to; n += s.step {
			values = append(values, fmt.Sprintf(s.format, n))
		}
	}
	return values, nil
}

// A span is a run of numbers or of letters.
type span struct {
	from, to, step int64
	format         string
}

// parseSpan gives every number the width of the first.
func parseSpan(text string) (span, error) {
	if m := letterSpan.FindStringSubmatch(text); m != nil {
		return span{from: int64(text[0]), to: int64(text[2]), step: numberOr(m[1], 1), format: "%c"}, nil
	}
	for _, form := range []*regexp.Regexp{slurmSpan, ansibleSpan} {
		if m := form.FindStringSubmatch(text); m != nil {
			from := numberOr(m[1], 0)
			return span{from: from, to: numberOr(m[2], from), step: numberOr(m[3], 1), format: fmt.Sprintf("%%0%dd", len(m[1]))}, nil
		}
	}
	return span{}, errBadRange
}

func numberOr(digits string, otherwise int64) int64 {
	if number, err := strconv.ParseInt(digits, 10, 64); err == nil {
		return number
	}
	return otherwise
}
