package cmdline

import (
	"fmt"

	"github.com/spf13/pflag"
)

// AllowOnce makes a flag refuse a second, different value. It is for a flag that says what must be tested,
// because the usual rule that the last value wins would silently drop the first. advice ends the error's text.
func AllowOnce(flags *pflag.FlagSet, name, advice string) {
	flag := flags.Lookup(name)
	flag.Value = &onceValue{Value: flag.Value, advice: advice}
}

type onceValue struct {
	pflag.Value
	advice string
	// given is nil until the flag has a value.
	given *string
}

func (v *onceValue) Set(text string) error {
	if v.given != nil && text != *v.given {
		return fmt.Errorf("the flag takes one value, and already has %q. %s", *v.given, v.advice)
	}
	v.given = &text
	return v.Value.Set(text)
}
