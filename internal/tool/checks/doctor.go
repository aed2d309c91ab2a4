package checks

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
)

// lookUpLimit is how long a name server may take.
const lookUpLimit = 5 * time.Second

// A Doctor is a command line of the doctor.
type Doctor struct {
	Listens, AsJSON, IsStrict bool
	// Device is the device that the user has named, if any.
	Device string

	port              uint16
	addr, source, via string
	classes           []host.Class
	loops, skipsGPUs  bool
	// usesSSH, user and rsh say how to start the far end. Accept makes shell of them.
	usesSSH   bool
	user, rsh string
	shell     []string
}

// Declare adds the doctor's flags to a set.
func (d *Doctor) Declare(flags *pflag.FlagSet) {
	flags.BoolVar(&d.Listens, "listen", false, "answer other hosts' checks until stopped, at ADDR or at every address")
	flags.BoolVar(&d.AsJSON, "json", false, "print the findings as one line of JSON")
	flags.BoolVar(&d.IsStrict, "strict", false, strictUsage)
	flags.BoolVar(&d.loops, "loopback", false, "measure each NIC of this host with each NUMA node, each GPU and each other NIC, and name the slow part")
	flags.BoolVar(&d.skipsGPUs, "no-gpu", false, noGPUUsage)
	DeclareClasses(flags, &d.classes)
	flags.Uint16Var(&d.port, "port", 0,
		fmt.Sprintf("the `PORT` of the listener (default %d), or of a plain server (default 9999, or 7174)", doctor.DefaultPort))
	flags.StringVar(&d.source, "src", "", "check the link from this host's address `ADDR`")
	cmdline.AllowOnce(flags, "src", "Run the doctor once for each address")
	flags.StringVar(&d.via, "via", "",
		"the other host's management address `ADDR`: ssh logs in there, or its listener is asked there which direction fails")
	flags.BoolVar(&d.usesSSH, "ssh", false, "start the far end by ssh, so that the other host needs no listener and no krpingd")
	flags.StringVar(&d.rsh, "rsh", "", rshUsage)
}

// Accept takes the arguments that follow the flags, and checks the whole command line.
func (d *Doctor) Accept(flags *pflag.FlagSet, args []string) error {
	isLink := len(args) > 0 && !d.Listens
	d.usesSSH = d.usesSSH || flags.Changed("rsh")
	switch hasPort := flags.Changed("port"); {
	case len(args) > 1:
		return fmt.Errorf("the doctor takes at most one address, and was given %d", len(args))
	case (d.loops || d.skipsGPUs) && (isLink || d.Listens):
		return errors.New("--loopback and --no-gpu are for the check of this host, which takes no ADDR and no --listen")
	case !isLink && (d.source+d.via != "" || d.classes != nil || d.usesSSH):
		return errors.New("--src, --via, --ssh, --rsh, --tos and --sl are for the check of a link, which needs ADDR and no --listen")
	case d.Listens && (d.AsJSON || d.IsStrict):
		return errors.New("--json and --strict are for the end that checks, and the listener has no findings")
	case hasPort && !isLink && !d.Listens:
		return errors.New("--port needs ADDR or --listen")
	case hasPort && d.port == 0:
		return errors.New("--port cannot be 0")
	}
	if _, err := inet.ParseAddr(d.source); d.source != "" && err != nil {
		return fmt.Errorf("--src %q is not an IP address", d.source)
	}
	if d.via != "" {
		d.via = d.takeUser(d.via)
		if err := inet.CheckHost(d.via); err != nil {
			return err
		}
	}
	if len(args) > 0 {
		d.takeAddr(d.takeUser(args[0]))
		if err := inet.CheckHost(d.addr); err != nil {
			return err
		}
	}
	if (d.Listens || d.usesSSH) && d.port == math.MaxUint16 {
		return errors.New("the listener also takes the next port, so --port must be below 65535")
	}
	return d.acceptShell(flags.Changed("rsh"))
}

// takeAddr takes HOST or HOST:PORT.
func (d *Doctor) takeAddr(arg string) {
	d.addr = arg
	name, text, err := net.SplitHostPort(arg)
	if port, notPort := strconv.ParseUint(text, 10, 16); err == nil && notPort == nil && port != 0 && d.port == 0 {
		d.addr, d.port = name, uint16(port)
	}
}

// Target looks up the names of the command line. For a listener the target is its own address, which may be invalid.
func (d *Doctor) Target(ctx context.Context) (t doctor.Target, err error) {
	source, _ := inet.ParseAddr(d.source) // It may be left out.
	t = doctor.Target{Port: d.port, Source: source.Unmap(), Device: d.Device, Classes: d.classes, InUse: host.ClassesOfJobs()}
	for addr, name := range map[*netip.Addr]string{&t.Addr: d.addr, &t.Via: d.via} {
		if name != "" && err == nil && (addr != &t.Via || !d.usesSSH) { // The name for ssh may be known only to ssh.
			*addr, err = inet.LookUp(ctx, "ip", name, lookUpLimit)
		}
	}
	if d.Listens {
		t.Port = cmp.Or(t.Port, doctor.DefaultPort)
	} else if err == nil && d.addr != "" {
		err = t.Check()
	}
	return t, err
}

// Examine checks the link to a target, or this host if the target has no address. near is an agent on this host, or nil
// for an agent in this process.
func (d *Doctor) Examine(ctx context.Context, prober *probe.Prober, near rpc.Caller, target doctor.Target) (*doctor.Report, error) {
	set := prober.Devices.WithDefault(target.Device)
	if !target.Addr.IsValid() && !d.loops {
		return doctor.Host(host.Take(set), host.TakeInside(set, !d.skipsGPUs)), nil
	}
	if near == nil {
		own := agent.New(prober.WithDevice(target.Device))
		defer own.Close()
		near = own.Methods()
	}
	if d.loops {
		return doctor.HostWithLoopback(ctx, near, host.Take(set), !d.skipsGPUs)
	}
	if d.usesSSH {
		return d.launchAndExamine(ctx, near, target)
	}
	return doctor.Link(ctx, near, nil, target)
}

// Listen runs a listener until ctx ends. log is given its banner once it listens, and then a line for each check.
func Listen(ctx context.Context, prober *probe.Prober, own doctor.Target, log func(line string)) error {
	listener, err := doctor.Listen(ctx, prober.WithDevice(own.Device), own.Addr, own.Port)
	if err != nil {
		return err
	}
	log(listener.Banner())
	listener.Serve(ctx, log)
	return nil
}

// ListenerArgs returns the command line of a listener.
func ListenerArgs(own doctor.Target) []string {
	args := []string{"--listen", fmt.Sprint("--port=", own.Port), "--device=" + own.Device}
	if own.Addr.IsValid() {
		args = append(args, own.Addr.String())
	}
	return args
}

// ParseDoctor makes a job of a write to the file doctor.
func ParseDoctor(env Env, words []string) (session.Job, harness.Options, error) {
	d := &Doctor{Device: env.Prober.Devices.Default}
	flags, options, err := parseLine(words, &d.Device, d.Declare)
	if err == nil {
		err = d.Accept(flags, flags.Args())
	}
	if d.usesSSH && env.IsGuest {
		return nil, options, errGuest("doctor with --ssh or --rsh")
	}
	j := &job{progress: session.Progress{State: session.Running, Test: "host"}}
	switch {
	case d.Listens:
		j.progress.State, j.progress.Test, options.IsServer = session.Listening, "listen", true
	case d.addr != "":
		j.progress.Test = "link"
	}
	j.run = func(ctx context.Context, s *session.Session) error { return d.runSession(ctx, s, j, env.Prober) }
	return j, options, badCommand(err)
}

func (d *Doctor) runSession(ctx context.Context, s *session.Session, j *job, prober *probe.Prober) error {
	if _, err := prober.Devices.Named(d.Device); d.Device != "" && !prober.Devices.Has(d.Device) {
		return err
	}
	target, err := d.Target(ctx)
	if err != nil {
		return cmp.Or(context.Cause(ctx), badCommand(err))
	}
	if d.Listens {
		err := Listen(ctx, prober, target, func(line string) {
			s.Log(line)
			s.Ready()
		})
		return cmp.Or(err, context.Cause(ctx))
	}
	s.Ready()
	report, err := d.Examine(ctx, prober, nil, target)
	if err != nil {
		return err
	}
	text, err := json.Marshal(report)
	if err != nil {
		return err
	}
	return j.conclude(s, report.String(), text, report.Findings, d.IsStrict)
}
