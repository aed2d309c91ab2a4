package krping

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/agnivade/levenshtein"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// Parse reads an option string such as "client,addr=192.0.2.1,port=9999,count=100". Its error
// matches EINVAL, and names every bad token.
func Parse(command string) (*Test, error) {
	c, err := parse(command)
	if err != nil {
		return nil, err
	}
	return newTest(c), nil
}

// NameIn returns the value of a command's name option, even if the rest of the command is bad.
func NameIn(command string) string {
	c, _ := parse(command)
	if c.Name == "" { // perhaps it has blanks where the commas should be
		c, _ = parse(strings.Join(strings.Fields(command), ","))
	}
	return c.Name
}

// optionTable is built once, and never changed.
var optionTable = sync.OnceValue(options)

// parse returns what it understood even of a bad command.
func parse(command string) (config, error) {
	command = strings.TrimSpace(command)
	c, table := defaults(), optionTable()
	c.trace = []string{"krping: proc write |" + command + "|"}
	var complaints []string
	for token := range strings.SplitSeq(command, ",") {
		if err := c.apply(table, strings.TrimSpace(token)); err != nil {
			complaints = append(complaints, err.Error())
		}
	}
	if len(complaints) > 0 {
		return c, errno.New(unix.EINVAL, strings.Join(complaints, "; "))
	}
	if err := c.check(); err != nil {
		return c, errno.Wrap(unix.EINVAL, err)
	}
	return c, nil
}

func (c *config) apply(table []option, token string) error {
	if token == "" {
		return nil
	}
	name, value, hasValue := strings.Cut(token, "=")
	name, value = strings.TrimSpace(name), strings.TrimSpace(value)
	i := slices.IndexFunc(table, func(o option) bool { return slices.Contains(o.names, strings.ToLower(name)) })
	if i < 0 {
		return unrecognized(table, name)
	}
	o := table[i]
	switch {
	case o.value != "" && !o.optional && !hasValue:
		return fmt.Errorf("the %s option requires an argument", name)
	case o.value == "" && hasValue:
		return fmt.Errorf("unexpected argument %s to the %s option", value, name)
	}
	if err := o.set(c, value); errors.Is(err, errNotNumeric) {
		return fmt.Errorf("%w in %s=%s%s", errNotNumeric, name, value, strings.TrimPrefix(err.Error(), errNotNumeric.Error()))
	} else if err != nil {
		return err
	}
	if o.trace != "" {
		c.trace = append(c.trace, strings.Replace(o.trace, "%s", value, 1))
	}
	return nil
}

func unrecognized(table []option, name string) error {
	text := "Unrecognized option " + name
	if words := strings.Fields(name); len(words) > 1 {
		return errors.New(text + " (options need commas between them)")
	}
	nearest, least := "", len(name)/2+1
	for _, o := range table {
		for _, known := range o.names {
			if distance := levenshtein.ComputeDistance(strings.ToLower(name), known); distance < least {
				nearest, least = known, distance
			}
		}
	}
	if nearest != "" {
		text += " (did you mean " + nearest + "?)"
	}
	return errors.New(text)
}
