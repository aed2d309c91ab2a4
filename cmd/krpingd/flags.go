package main

import (
	"cmp"
	"errors"
	"os"
	"strconv"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/tool/checks"
)

// sharedFlags are those that every command takes.
type sharedFlags struct {
	conf            *devices.Conf // what datConf names, once it has been read
	device, datConf string
	debug           bool
	limits          limitFlags
}

func (f *sharedFlags) declare(flags *pflag.FlagSet) {
	checks.DeclareDevice(flags, &f.device, os.Getenv(devices.DefaultVariable))
	flags.StringVar(&f.datConf, "dat-conf", "", "read more DAT adapters from `FILE` (default $DAT_OVERRIDE, or else /etc/dat.conf or /etc/rdma/dat.conf)")
	flags.BoolVar(&f.debug, "debug", false, "log the debug trace of every test")
	f.limits.declare(flags)
}

func (f *sharedFlags) devices() (*devices.Set, error) {
	set := devices.NewSet(f.device, int(f.limits.handshakes)) // the kernel takes back what it holds when the process ends
	if f.device == "" {
		return set, nil
	}
	_, err := set.Named(f.device)
	return set, err
}

func (f *sharedFlags) prober(set *devices.Set) *probe.Prober {
	return probe.New(set, f.limits.newGuard(), false)
}

// adapters logs the bad lines of dat.conf, which spoil no other.
func (f *sharedFlags) adapters(log *kmsg.Log) (*devices.Adapters, error) {
	set, err := f.devices()
	if err != nil {
		return nil, err
	}
	adapters := devices.NewAdapters(set, log.Trace)
	if f.debug {
		adapters.Adapters() // so that the trace meets the devices now, as the module's did on loading
	}
	if f.conf == nil {
		if f.conf, err = devices.ReadConf(cmp.Or(f.datConf, os.Getenv("DAT_OVERRIDE"))); err != nil {
			return nil, err
		}
	}
	for _, bad := range adapters.LoadConf(f.conf) {
		log.Add(zerolog.WarnLevel, 0, "krpingd: skipped "+bad.Error())
	}
	return adapters, nil
}

func (f *sharedFlags) newLog(sink kmsg.Sink) *kmsg.Log {
	log := kmsg.New(int(f.limits.log), sink)
	log.Debug.Store(f.debug)
	return log
}

// formatFlag is the value of --log-format.
type formatFlag kmsg.Format

func (f *formatFlag) String() string { return string(*f) }
func (*formatFlag) Type() string     { return "text|json" }

func (f *formatFlag) Set(value string) error {
	if format := kmsg.Format(value); format != kmsg.Text && format != kmsg.JSON {
		return errors.New("use text or json")
	}
	*f = formatFlag(value)
	return nil
}

// secondsFlag takes what krping's options do: seconds, or a number with a unit.
type secondsFlag time.Duration

func (f *secondsFlag) String() string {
	return strconv.FormatFloat(time.Duration(*f).Seconds(), 'f', -1, 64)
}
func (*secondsFlag) Type() string { return "SECONDS" }

func (f *secondsFlag) Set(value string) error {
	d, err := cmdline.ParseSeconds(value)
	if err == nil && (d < 10*time.Millisecond || d > 24*time.Hour) {
		return errors.New("that is not from 10ms to 24h")
	}
	*f = secondsFlag(d)
	return err
}
