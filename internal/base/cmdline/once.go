package cmdline

import (
	"fmt"

	"github.com/spf13/pflag"
)

// AllowOnce makes a flag refuse a second, different value. It is for a flag that chooses what is tested,
// because the usual rule that the last value wins would silently leave the first one untested. advice ends the error's text.
func AllowOnce(flags *pflag.FlagSet, name, advice string) {
	flag := flags.Lookup(name)
	flag.Value = &onceValue{Value: flag.Value, advice: advice}
}

type onceValue struct {
	pflag.Value
	advice string
	isSet  bool
}

func (v *onceValue) Set(text string) error {
	if v.isSet && text != v.String() {
		return fmt.Errorf("the flag takes one value, and already has %q. %s", v.String(), v.advice)
	}
	v.isSet = true
	return v.Value.Set(text)
}
