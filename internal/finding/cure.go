package finding

import (
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// These are places for a cure. Any other place is the name of a host, or a phrase that can follow "on".
const (
	// Here is the host on which the report is read.
	Here = ""
	// BothHosts is for a fault of a link that has not been traced to one of its ends.
	BothHosts = "both hosts"
)

// A Cure is a command that repairs a fault, or that shows where to look. In JSON it is one line for a shell.
type Cure struct {
	// Where is the place in which to run the command.
	Where   string
	Command string
	// Note says what the command shows, or what no command can do. It may be empty.
	Note string
}

// NewCure formats a command. It quotes each name for the shell, because a peer may have chosen the name.
func NewCure(where, note, command string, names ...string) Cure {
	words := make([]any, len(names))
	for i, name := range names {
		words[i] = escape.Word(name)
	}
	return Cure{Where: where, Command: fmt.Sprintf(command, words...), Note: note}
}

// NarrowedTo returns the cure of a link's fault, once that fault is known to lie with one host.
func (c Cure) NarrowedTo(host string) Cure {
	if c.Where == BothHosts {
		c.Where = host
	}
	return c
}

// String returns the command, followed by a comment that has the place and the note.
func (c Cure) String() string {
	comment := c.Note
	if c.Where != Here {
		comment = strings.TrimSuffix("on "+c.Where+". "+c.Note, ". ")
	}
	if comment == "" {
		return escape.Line(c.Command)
	}
	// An interactive zsh has no comments, so the comment must also be harmless as words of the command.
	comment = strings.Map(func(r rune) rune {
		if strings.ContainsRune("`$;&|<>()\\'\"!*?[]{}", r) {
			return '_'
		}
		return r
	}, comment)
	return escape.Line(c.Command + "  # " + comment)
}

// MarshalText implements [encoding.TextMarshaler].
func (c Cure) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// UnmarshalText keeps the whole line of a stored report as the command, so that the line is written again unchanged.
func (c *Cure) UnmarshalText(line []byte) error {
	*c = Cure{Command: string(line)}
	return nil
}
