package harness

import (
	"fmt"
	"time"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/verbs/fault"
)

// What a test allows unless its command says otherwise.
const (
	defaultTimeout    = 30 * time.Second
	defaultClientWait = 2 * time.Second
)

// A Spelling is how a tool's users write an option, as a format for its name.
type Spelling string

// The spellings.
const (
	LongFlag   Spelling = "--%s"
	Assignment Spelling = "%s="
)

// Options are the settings that a session of any tool has.
type Options struct {
	// Name names the session, and Background lets its writer go once it is ready.
	Name       string
	Background bool
	IsServer   bool
	// Timeout is how long the peer may owe an answer. 0 is forever.
	Timeout time.Duration
	// Wait, unless nil, is how long a server waits for a client, or a client for a server.
	Wait  *time.Duration
	Fault fault.Fault

	spelling Spelling
}

// NewOptions returns the defaults. Messages name the options in the given spelling.
func NewOptions(spelling Spelling) Options {
	return Options{Timeout: defaultTimeout, spelling: spelling}
}

func (o *Options) spell(name string) string { return fmt.Sprintf(string(o.spelling), name) }

// SessionFlags declares the options that concern a session, and not its test.
func (o *Options) SessionFlags() []cmdline.Flag {
	return []cmdline.Flag{
		{Name: "--name", Value: "NAME", Help: "names the session", Set: o.SetName},
		{Name: "--background", Help: "a write returns once a server listens, or a client has connected", Set: cmdline.Switch(&o.Background)},
	}
}

// Flags declares the options, for a tool whose command line has flags.
func (o *Options) Flags() []cmdline.Flag {
	return append(o.SessionFlags(), []cmdline.Flag{
		{Name: "--wait", Value: "SECONDS", Help: "how long a server waits for a client (forever), or a client for a server (2)", Set: o.setWait},
		{Name: "--timeout", Value: "SECONDS", Help: "how long the peer may owe an answer (30; 0 is forever)", Set: o.setTimeout},
		{Name: "--fault", Value: "KIND[@N]", Help: "inject a fault at this end, in iteration N (0)", Set: o.SetFault},
	}...)
}

// SetName sets Name, unless the name is bad.
func (o *Options) SetName(name string) error {
	err := cmdline.CheckName(name)
	if err == nil {
		o.Name = name
	}
	return err
}

// SetFault sets Fault from KIND or KIND@N.
func (o *Options) SetFault(text string) (err error) {
	o.Fault, err = fault.Parse(text)
	return err
}

func (o *Options) setWait(text string) error {
	wait, err := cmdline.ParseSeconds(text)
	o.Wait = &wait
	return err
}

func (o *Options) setTimeout(text string) (err error) {
	o.Timeout, err = cmdline.ParseSeconds(text)
	return err
}

// TakeOptions returns the options among args, and the tool's own arguments.
func TakeOptions(args []string) (Options, []string, error) {
	o := NewOptions(LongFlag)
	rest, err := cmdline.TakeLongFlags(o.Flags(), args)
	return o, rest, err
}
