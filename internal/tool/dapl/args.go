package dapl

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs/fault"
)

// Options are what krpingd adds to the arguments of both tools.
type Options struct {
	Name       string
	Background bool
	Timeout    time.Duration
	Fault      fault.Fault
	// IsServer comes from the tool's own arguments.
	IsServer bool
	wait     *time.Duration
}

// Flags declares the options.
func (o *Options) Flags() []cmdline.Flag {
	return []cmdline.Flag{
		{Name: "--name", Value: "NAME", Help: "names the session", Set: func(name string) error {
			err := cmdline.CheckName(name)
			if err == nil {
				o.Name = name
			}
			return err
		}},
		{Name: "--background", Value: "", Help: "a write returns once a server listens, or a client has connected", Set: cmdline.Switch(&o.Background)},
		{Name: "--wait", Value: "SECONDS", Help: "how long a server waits for a client (forever), or a client for a server (2)", Set: func(text string) error {
			d, err := cmdline.ParseSeconds(text)
			o.wait = &d
			return err
		}},
		{Name: "--timeout", Value: "SECONDS", Help: "how long the peer may owe an answer (30; 0 is forever)", Set: func(text string) (err error) {
			o.Timeout, err = cmdline.ParseSeconds(text)
			return err
		}},
		{Name: "--fault", Value: "KIND[@N]", Help: "inject a fault at this end, in iteration N (0)", Set: func(text string) (err error) {
			o.Fault, err = fault.Parse(text)
			return err
		}},
	}
}

// TakeOptions returns the options among args, and the tool's own arguments.
func TakeOptions(args []string) (Options, []string, error) {
	o := Options{Timeout: timeout.Default}
	rest, err := cmdline.TakeLongFlags(o.Flags(), args)
	// The tools print their arguments, where one would pass for a line of its own.
	if i := slices.IndexFunc(args, func(arg string) bool { return strings.Contains(arg, "\n") }); i >= 0 {
		err = fmt.Errorf("the argument %.80q has a line break", args[i])
	}
	return o, rest, err
}

// clientWait is how long a client tries again while nobody listens.
func (o *Options) clientWait() time.Duration { return *cmp.Or(o.wait, new(timeout.DefaultClientWait)) }

// serverWait is how long a server waits for its first client. 0 is forever.
func (o *Options) serverWait() time.Duration { return *cmp.Or(o.wait, new(time.Duration)) }
