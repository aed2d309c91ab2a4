package hostlist

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// A line is one that is neither blank nor only a comment.
type line struct {
	number int
	// whole still has its comment. Text and fields do not.
	whole, text string
	fields      []string
}

// fail gives an error the line's number. It returns nil for nil.
func (n line) fail(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%d: %w", n.number, err)
}

// ReadFile is Read for a file.
func ReadFile(path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return Read(path, file)
}

// Read returns the hosts of a file in any of the package's forms. Comments begin with #. The path is for its errors.
func Read(path string, file io.Reader) ([]string, error) {
	texts, err := osutil.ReadLines(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	var lines []line
	for i, whole := range texts {
		text, _, _ := strings.Cut(whole, "#")
		if fields := strings.Fields(text); len(fields) > 0 {
			lines = append(lines, line{number: i + 1, whole: strings.TrimSpace(whole), text: strings.TrimSpace(text), fields: fields})
		}
	}
	var l list
	if err := l.addLines(lines); err != nil {
		return nil, fmt.Errorf("%s:%w", path, err)
	}
	if l.hosts == nil {
		return nil, fmt.Errorf("%s %w", path, ErrEmpty)
	}
	return l.hosts, nil
}

// addLines chooses the form of the file. Each of its errors begins with a line number.
func (l *list) addLines(lines []line) error {
	if len(lines) > 0 && dateOfSinfo.MatchString(lines[0].text) {
		lines = lines[1:]
	}
	switch {
	case len(lines) == 0:
		return nil
	case isTableHead(lines[0]):
		return l.addTable(lines[0], lines[1:])
	case slices.ContainsFunc(lines, isOfInventory):
		return l.addInventory(lines)
	case slices.ContainsFunc(lines, isOfEtcHosts):
		return l.addEtcHosts(lines)
	}
	return l.addPlain(lines)
}
