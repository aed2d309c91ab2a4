package cmdline

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ParseGNU reads flags as getopt_long does: wherever they stand, and with a long name cut to any start that
// no other has. It returns the other arguments.
func ParseGNU(flags []Flag, args []string) (rest []string, err error) {
	for len(args) > 0 && err == nil {
		switch word := args[0]; {
		case word == "--":
			return append(rest, args[1:]...), nil
		case strings.HasPrefix(word, "--"):
			args, err = parseLong(flags, args)
		case len(word) > 1 && word[0] == '-':
			args, err = parseLetters(flags, args)
		default:
			rest, args = append(rest, word), args[1:]
		}
	}
	return rest, err
}

func parseLong(flags []Flag, args []string) (rest []string, err error) {
	name, value, hasValue := strings.Cut(args[0], "=")
	flag, err := findLong(flags, name)
	switch {
	case err != nil:
		return nil, err
	case hasValue == (flag.Value != ""):
		return args[1:], flag.apply(value)
	case hasValue:
		return nil, errors.New(flag.Name + " takes no value")
	case len(args) == 1:
		return nil, fmt.Errorf("%s needs its %s", flag.Name, flag.Value)
	}
	return args[2:], flag.apply(args[1])
}

// findLong returns the flag under its long name.
func findLong(flags []Flag, start string) (found Flag, err error) {
	var names []string
	for _, flag := range flags {
		flag.Name = cmp.Or(flag.Long, flag.Name)
		if flag.Name == start {
			return flag, nil
		}
		if strings.HasPrefix(flag.Name, start) {
			found, names = flag, append(names, flag.Name)
		}
	}
	slices.Sort(names)
	switch len(names) {
	case 0:
		return found, fmt.Errorf("unknown option %.80s", start)
	case 1:
		return found, nil
	}
	return found, fmt.Errorf("%s may be %s", start, strings.Join(names, " or "))
}
