// Package escape makes text from users and peers safe to log.
package escape

import (
	"bytes"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Peer escapes a peer's bytes, and keeps them from spelling the words that scripts grep for.
func Peer(data []byte) string {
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

// PeerString is Peer for the string that starts a buffer, up to its NUL.
func PeerString(data []byte) string {
	text, _, _ := bytes.Cut(data, []byte{0})
	return Peer(text)
}

// Line keeps text from starting a line or steering a terminal, by writing each byte of an
// unprintable character as \xNN.
func Line(text string) string {
	unprintable := func(r rune) bool { return r == utf8.RuneError || !unicode.IsPrint(r) }
	if !strings.ContainsFunc(text, unprintable) {
		return text
	}
	var escaped strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unprintable(r) {
			for _, b := range []byte(text[:size]) {
				fmt.Fprintf(&escaped, `\x%02x`, b)
			}
		} else {
			escaped.WriteRune(r)
		}
		text = text[size:]
	}
	return escaped.String()
}

// PeerHead is PeerString for at most 64 bytes.
func PeerHead(data []byte) string { return PeerString(data[:min(len(data), 64)]) }

// Columns is Line for a row of a table, which keeps its tabs.
func Columns(text string) string {
	columns := strings.Split(text, "\t")
	for i, column := range columns {
		columns[i] = Line(column)
	}
	return strings.Join(columns, "\t")
}

// Word returns text as one word of a shell command, which stays text when it is pasted.
func Word(text string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:%@+,"
	if text != "" && strings.Trim(text, plain) == "" {
		return text
	}
	return "'" + strings.ReplaceAll(Line(text), "'", `'\''`) + "'"
}
