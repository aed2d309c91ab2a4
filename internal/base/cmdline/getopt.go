package cmdline

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A Flag is declared once, for the parser and for the help.
type Flag struct {
	// Name is "-x" or "--word". Value names its argument, if it takes one.
	Name, Value, Help string
	// Long is the "--word" that stands for a Name of one letter, in [ParseGNU].
	Long string
	Set  func(value string) error
}

// Switch is the Set of a flag with no argument.
func Switch(on *bool) func(string) error {
	return func(string) error {
		*on = true
		return nil
	}
}

// Text is the Set of a flag whose argument may be any word.
func Text(text *string) func(string) error {
	return func(value string) error {
		*text = value
		return nil
	}
}

// Number is the Set of a flag that takes an integer, in decimal or in hex.
func Number(n *int, least, most int) func(string) error {
	return func(value string) error {
		digits, base := value, 10
		if hex, ok := strings.CutPrefix(strings.ToLower(value), "0x"); ok {
			digits, base = hex, 16
		}
		parsed, err := strconv.ParseInt(digits, base, 0)
		if err != nil || int(parsed) < least || int(parsed) > most {
			return fmt.Errorf("give a number from %d to %d", least, most)
		}
		*n = int(parsed)
		return nil
	}
}

func (f Flag) apply(value string) error {
	if err := f.Set(value); err != nil {
		return fmt.Errorf("%s: %w", strings.TrimSpace(fmt.Sprintf("%s %.80s", f.Name, value)), err)
	}
	return nil
}

// ParseFlags reads one-letter flags as getopt does, and returns what follows them.
func ParseFlags(flags []Flag, args []string) (rest []string, err error) {
	for len(args) > 0 && len(args[0]) > 1 && args[0][0] == '-' && err == nil {
		args, err = parseLetters(flags, args)
	}
	return args, err
}

// parseLetters reads the first argument, and the second if that is the value of a flag.
func parseLetters(flags []Flag, args []string) (rest []string, err error) {
	word, rest := args[0], args[1:]
	for letters := word[1:]; letters != ""; {
		i := slices.IndexFunc(flags, func(f Flag) bool { return f.Name == "-"+letters[:1] })
		if i < 0 {
			return nil, fmt.Errorf("unknown option %.80s: %s", word, choices(flags))
		}
		flag, value := flags[i], ""
		letters = letters[1:]
		switch {
		case flag.Value == "":
		case letters != "":
			value, letters = letters, ""
		case len(rest) > 0:
			value, rest = rest[0], rest[1:]
		default:
			return nil, fmt.Errorf("%s needs its %s", flag.Name, flag.Value)
		}
		if err := flag.apply(value); err != nil {
			return nil, err
		}
	}
	return rest, nil
}

func choices(flags []Flag) string {
	const most = 30
	if len(flags) > most {
		return "--help lists those that there are"
	}
	var names []string
	for _, flag := range flags {
		names = append(names, flag.Name)
	}
	return "here there is " + strings.Join(names, " ")
}

// TakeLongFlags reads these flags wherever they stand, and returns the other arguments. It goes on
// after a bad one, so that a refused command still has its name.
func TakeLongFlags(flags []Flag, args []string) (rest []string, err error) {
	// The tools print their arguments, and the second line of an argument could pass for a line of the log.
	if i := slices.IndexFunc(args, func(arg string) bool { return strings.Contains(arg, "\n") }); i >= 0 {
		err = fmt.Errorf("the argument %.80q has a line break", args[i])
	}
	for ; len(args) > 0; args = args[1:] {
		name, value, hasValue := strings.Cut(args[0], "=")
		i := slices.IndexFunc(flags, func(f Flag) bool { return f.Name == name })
		switch {
		case i < 0:
			rest = append(rest, args[0])
		case hasValue == (flags[i].Value != ""):
			err = cmp.Or(err, flags[i].apply(value))
		case hasValue:
			err = cmp.Or(err, errors.New(name+" takes no value"))
		case len(args) == 1:
			err = cmp.Or(err, fmt.Errorf("%s needs its %s", name, flags[i].Value))
		default:
			args = args[1:]
			err = cmp.Or(err, flags[i].apply(args[0]))
		}
	}
	return rest, err
}

// Help has a line for each flag.
func Help(flags []Flag) string {
	var text strings.Builder
	for _, flag := range flags {
		name := flag.Name
		if flag.Long != "" {
			name += ", " + flag.Long
		}
		fmt.Fprintf(&text, "  %-17s  %s\n", name+" "+flag.Value, flag.Help)
	}
	return text.String()
}
