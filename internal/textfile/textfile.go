// Package textfile reads the files that users write, as whatever editor has saved them.
package textfile

import (
	"errors"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxSize = 1 << 20

// Lines takes a byte order mark, UTF-16 with one, and every kind of line end.
func Lines(file io.Reader) ([]string, error) {
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(file, maxSize+1), unicode.BOMOverride(transform.Nop)))
	if err == nil && len(text) > maxSize {
		err = errors.New("it is longer than 1 MiB")
	}
	// Files that were joined have a byte order mark in the middle.
	return strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(string(text)), "\n"), err
}
