package fabric

// Many cures are the user's own command again, after a repair or with one more flag.

import (
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/finding"
)

// commandLine returns the command that has these arguments, ready for a shell.
func commandLine(args []string) string {
	words := []string{"krpingd"}
	for _, arg := range args {
		words = append(words, escape.Word(arg))
	}
	return strings.Join(words, " ")
}

// withoutFlags leaves out the named flags, each of which takes a value.
func withoutFlags(args []string, flags ...string) (kept []string) {
	for i := 0; i < len(args); i++ {
		flag, _, hasValue := strings.Cut(args[i], "=")
		if !slices.Contains(flags, flag) {
			kept = append(kept, args[i])
		} else if !hasValue {
			i++
		}
	}
	return kept
}

// rerun returns a cure that repeats this run. setting is a flag and its value, or nothing, and replaces that flag of the run.
// The cure writes no report, because that would replace the report that has the finding.
func (o *Options) rerun(note string, setting ...string) finding.Cure {
	const longest = 400 // Many findings may have the cure, and a list of hosts can be very long.
	dropped := slices.Concat([]string{"--json", "--html", "--junit", "--bad-hosts", "--good-hosts", "--deadline"}, setting[:min(len(setting), 1)])
	command := commandLine(append(withoutFlags(o.Args, dropped...), setting...))
	if len(command) > longest || o.Args == nil {
		command = commandLine(append([]string{"fabric", "FLAGS"}, setting...))
	}
	return finding.Cure{Where: finding.Here, Command: command, Note: note}
}

// rerunAfter returns the cure for a fault in the switches, where krpingd has no command to offer.
func (o *Options) rerunAfter(repair string) finding.Cure {
	return o.rerun("First " + repair + ". Then run this to check the repair")
}
