// Package peertext makes what a peer sent safe to log.
package peertext

import (
	"bytes"
	"fmt"
	"strings"
)

// Printable escapes a peer's bytes, and keeps them from spelling the words that scripts grep for.
func Printable(data []byte) string {
	var text strings.Builder
	for i, b := range data {
		verdict := bytes.HasPrefix(data[i:], []byte(" error")) || bytes.HasPrefix(data[i:], []byte(" failed"))
		if b < ' ' || b > '~' || verdict {
			fmt.Fprintf(&text, `\x%02x`, b)
		} else {
			text.WriteByte(b)
		}
	}
	return text.String()
}

// Head is Printable for the string that starts a buffer: up to its NUL, and at most 64 bytes.
func Head(data []byte) string {
	text, _, _ := bytes.Cut(data[:min(len(data), 64)], []byte{0})
	return Printable(text)
}
