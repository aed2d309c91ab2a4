// Package hostlist reads lists of hosts, as Slurm writes them and as people keep them in files.
package hostlist

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// MaxHosts is the length of the longest list.
const MaxHosts = 1 << 16

const maxName = 253

var (
	errTooMany = fmt.Errorf("there are more than %d hosts", MaxHosts)

	// A name must be one word to a shell, and no option to ssh.
	plainName = regexp.MustCompile(`^(\w[\w.-]*@)?\w[\w.-]*$`)
	// These follow a name in the files of Open MPI and Intel MPI. MPICH writes name:8.
	setting = regexp.MustCompile(`^(slots|max[-_]slots|count|cpu|ifhn|binding)=\S*$`)
	ranks   = regexp.MustCompile(`^([^:]+):\d+$`)
	spaced  = regexp.MustCompile(`\s*=\s*`)
)

// A list keeps the order in which its hosts were first named.
type list struct {
	hosts []string
	has   map[string]bool
	// named counts repeats too, which also take time.
	named int
}

// Parse takes names and ranges with commas or spaces between them, as in "node[01-64,70],gpu7", or else "@FILE".
// It drops repeats.
func Parse(text string) ([]string, error) {
	if path, isFile := strings.CutPrefix(text, "@"); isFile {
		return ReadFile(path)
	}
	l := list{has: make(map[string]bool)}
	if err := l.addLine(text); err != nil {
		return nil, err
	}
	if l.hosts == nil {
		return nil, errors.New("the list names no host")
	}
	return l.hosts, nil
}

// ReadFile takes a list on each line. It skips comments, which begin with #, and what MPI adds to a name.
func ReadFile(path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	lines, err := osutil.ReadLines(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	l := list{has: make(map[string]bool)}
	for i, line := range lines {
		line, _, _ = strings.Cut(line, "#")
		if err := l.addLine(line); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, i+1, err)
		}
	}
	if l.hosts == nil {
		return nil, fmt.Errorf("%s names no host", path)
	}
	return l.hosts, nil
}

func (l *list) addLine(line string) error {
	isInRange := false
	words := strings.FieldsFunc(spaced.ReplaceAllString(line, "="), func(r rune) bool {
		isInRange = r == '[' || isInRange && r != ']'
		return !isInRange && (r == ',' || unicode.IsSpace(r))
	})
	for i, word := range words {
		if i > 0 && setting.MatchString(word) {
			continue
		}
		if len(word) > osutil.MaxTextSize/8 || strings.Count(word, "[") > 8 {
			return fmt.Errorf("%.60q is too long", word)
		}
		if err := l.expand("", ranks.ReplaceAllString(word, "$1")); errors.Is(err, errTooMany) {
			return err
		} else if err != nil {
			return fmt.Errorf("%.60q %w", word, err)
		}
	}
	return nil
}

func (l *list) expand(done, rest string) error {
	head, rest, hasRange := strings.Cut(rest, "[")
	if len(done)+len(head) > maxName {
		return errors.New("is too long for a name")
	}
	if !hasRange {
		return l.add(done + head)
	}
	ranges, rest, isClosed := strings.Cut(rest, "]")
	if !isClosed {
		return errors.New("has no ] to end its range")
	}
	for span := range strings.SplitSeq(ranges, ",") {
		from, to, width, err := parseSpan(strings.TrimSpace(span))
		for n := from; n <= to && err == nil; n++ {
			err = l.expand(fmt.Sprintf("%s%s%0*d", done, head, width, n), rest)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// parseSpan takes "7" or "01-64". The first number's width is that of all.
func parseSpan(span string) (from, to uint64, width int, err error) {
	first, last, isRange := strings.Cut(span, "-")
	if !isRange {
		last = first
	}
	from, badFirst := strconv.ParseUint(first, 10, 63)
	to, badLast := strconv.ParseUint(last, 10, 63)
	switch {
	case badFirst != nil || badLast != nil || len(first) > 18:
		err = errors.New("has a range that is not like [01-64,70]")
	case to < from:
		err = errors.New("has a range that ends below its start")
	case to-from >= MaxHosts:
		err = errTooMany
	}
	return from, to, len(first), err
}

func (l *list) add(name string) error {
	addr, err := netip.ParseAddr(name)
	switch isAddr := err == nil && addr.Zone() == ""; {
	case strings.HasPrefix(name, "-"):
		return errors.New("begins with -, and would be taken for an option")
	case !isAddr && strings.Trim(name, "0123456789.") == "":
		return errors.New("is neither a name nor a whole address")
	case !isAddr && !plainName.MatchString(name):
		return errors.New("is no host name: those have only letters, digits, dots, dashes and underscores")
	}
	l.named++
	if key := strings.ToLower(name); !l.has[key] {
		l.has[key], l.hosts = true, append(l.hosts, name)
	}
	if len(l.hosts) > MaxHosts || l.named > 8*MaxHosts {
		return errTooMany
	}
	return nil
}
