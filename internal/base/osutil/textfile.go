package osutil

import (
	"errors"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxTextSize is the length of the longest file that ReadLines takes.
const MaxTextSize = 1 << 20

// ReadLines reads a file as whatever editor has saved it. It takes a byte order mark, UTF-16 with one, and every kind of line end.
func ReadLines(file io.Reader) ([]string, error) {
	const maxSaved = 2*MaxTextSize + 2 // UTF-16 has two bytes for a character, and for its byte order mark.
	saved, err := io.ReadAll(io.LimitReader(file, maxSaved+1))
	if err != nil {
		return nil, err
	}
	// A transform.Reader would allocate 8 KiB for every command that is written to the tree.
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), saved)
	if len(saved) > maxSaved || len(text) > MaxTextSize {
		err = errors.New("it is longer than 1 MiB")
	}
	// Files that were joined have a byte order mark in the middle.
	return strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(string(text)), "\n"), err
}
