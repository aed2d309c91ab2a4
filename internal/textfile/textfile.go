// Package textfile reads the files that users write, as whatever editor has saved them.
package textfile

import (
	"errors"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the length of the longest file that Lines takes.
const MaxSize = 1 << 20

// Lines takes a byte order mark, UTF-16 with one, and every kind of line end.
func Lines(file io.Reader) ([]string, error) {
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(file, MaxSize+1), unicode.BOMOverride(transform.Nop)))
	if err == nil && len(text) > MaxSize {
		err = errors.New("it is longer than 1 MiB")
	}
	// Files that were joined have a byte order mark in the middle.
	return strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(string(text)), "\n"), err
}
