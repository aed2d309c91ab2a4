package hostlist

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// maxRanks is the largest N of HOST:N that is taken for a number of ranks. A larger number is more likely a port.
const maxRanks = 1024

var (
	// These follow a name in the files of Open MPI, Intel MPI, MPICH and DeepSpeed, and do not change which machine is meant.
	harmlessSetting = regexp.MustCompile(`^((slots|max[-_](slots|count)|slots[-_]max|count|cpu|np)=(\d+|auto)|(ifhn|binding)=\S*)$`)
	ranks           = regexp.MustCompile(`^((?:[^:\[]|\[[^\]]*\])+):(\d+)$`)
	count           = regexp.MustCompile(`^[1-9]\d*$`)
	spaced          = regexp.MustCompile(`\s*=\s*`)

	// These words are far more likely to be the title of a list or of a column than the name of a host.
	heading = regexp.MustCompile(`(?i)^((host|node)[-_]?(name|list|file)?s?|machines|servers|names?|fqdn|ip|(ip[-_]?)?addr(ess(es)?)?|` +
		`slots|cpus|gpus|state|status)$`)
)

// addPlain reads lines that each make sense alone.
func (l *list) addPlain(lines []line) error {
	first := lines[0]
	if words := splitList(first.text); len(words) > 0 && heading.MatchString(words[0]) && !slices.ContainsFunc(words, isSetting) {
		return first.fail(fmt.Errorf("%.60q looks like a heading: begin the line with #, or write NAME:1 for such a host", first.text))
	}
	if len(lines) > 1 && all(lines, isNameAndAddress) {
		return first.fail(fmt.Errorf("%.60q may be one host with its address, or two hosts: "+
			"keep only the name or the address, or put a comma between two hosts", first.text))
	}
	columns := make(map[string]int)
	for _, n := range lines {
		if err := l.addPlainLine(n, columns); err != nil {
			return n.fail(err)
		}
	}
	return nil
}

func all[T any](items []T, is func(T) bool) bool {
	return !slices.ContainsFunc(items, func(item T) bool { return !is(item) })
}

func isNameAndAddress(n line) bool {
	return len(n.fields) >= 2 && isName(n.fields[0]) && isAddress(n.fields[1])
}

// addPlainLine notes in columns the last line on which each word has followed another word.
func (l *list) addPlainLine(n line, columns map[string]int) error {
	if hosts, isRow := hostsOfRow(cellsOf(n)); isRow {
		return l.addWords(splitList(hosts))
	}
	if names := namesWithCounts(n.fields); names != nil {
		return l.addWords(names)
	}
	words := splitList(n.text)
	names := slices.DeleteFunc(slices.Clone(words), isSetting)
	for i, field := range n.fields {
		followsComma := i > 0 && strings.HasSuffix(n.fields[i-1], ",")
		if len(names) > 1 && !followsComma && (heading.MatchString(field) || i > 0 && isNodeState(field)) {
			return fmt.Errorf("%.60q looks like a state or a heading, and not a host: remove it, or put commas between the hosts", field)
		}
	}
	for _, name := range names[min(len(names), 1):] {
		if earlier := columns[name]; earlier != 0 && earlier != n.number {
			return fmt.Errorf("%.60q is also on line %d, so it looks like a column that describes the hosts: "+
				"remove that column, or name each host once", name, earlier)
		}
		columns[name] = n.number
	}
	return l.addWords(words)
}

// namesWithCounts returns the names of "a 4" or "a 4 b 8", or nil for another line. In "a 04" the number is no count.
func namesWithCounts(fields []string) (names []string) {
	for pair := range slices.Chunk(fields, 2) {
		if len(pair) < 2 || !count.MatchString(pair[1]) || strings.HasSuffix(pair[0], ",") || isSetting(pair[0]) {
			return nil
		}
		names = append(names, pair[0])
	}
	return names
}

// splitList splits at commas and white space, except within a range or around the = of a setting.
func splitList(text string) []string {
	isInRange := false
	return strings.FieldsFunc(spaced.ReplaceAllString(text, "="), func(r rune) bool {
		isInRange = r == '[' || isInRange && r != ']'
		return !isInRange && (r == ',' || unicode.IsSpace(r))
	})
}

func isSetting(word string) bool { return strings.Contains(word, "=") && !strings.HasPrefix(word, "-") }

// addWords takes hosts, each of which may be followed by settings.
func (l *list) addWords(words []string) error {
	for len(words) > 0 {
		end := 1
		for end < len(words) && isSetting(words[end]) {
			end++
		}
		pattern, err := applySettings(words[0], words[1:end])
		if err == nil {
			err = l.addPattern(pattern)
		}
		if err != nil {
			return err
		}
		words = words[end:]
	}
	return nil
}

// applySettings returns the pattern without its number of ranks, and with the user that a setting gives.
func applySettings(pattern string, settings []string) (_ string, err error) {
	if m := ranks.FindStringSubmatch(pattern); m != nil {
		if numberOr(m[2], maxRanks+1) > maxRanks {
			return "", fmt.Errorf("%.60q may end in a port or in a number of ranks: "+
				"write slots=N for ranks, or remove a port and set Port in ~/.ssh/config", pattern)
		}
		pattern = m[1]
	}
	for _, setting := range settings {
		switch key, value, _ := strings.Cut(setting, "="); {
		case key == "user" || key == "username":
			pattern, err = withUser(pattern, value)
		case key == "port":
			err = checkPort(setting, value)
		case !harmlessSetting.MatchString(setting):
			err = fmt.Errorf("%.60q is no host name, and no setting that is known to be harmless: remove it", setting)
		}
		if err != nil {
			return "", err
		}
	}
	return pattern, nil
}
