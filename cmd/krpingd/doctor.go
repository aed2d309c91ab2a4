package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
)

type doctorFlags struct {
	listen, asJSON bool
	port           uint16
	source, via    string
}

func newDoctor(shared *sharedFlags) *cobra.Command {
	var f doctorFlags
	command := &cobra.Command{
		Use:   "doctor [flags] [ADDR]",
		Short: "Say what is wrong with this host, or with its link to another",
		Long: `With no ADDR it checks this host. With one it checks the link to that host, where "krpingd doctor --listen" runs.
Against a krping server with persist, or "rping -s -P", it does what one end can. It changes nothing.
It exits with 1 if it finds an error, with 2 for a bad command, and otherwise with 0.`,
		Example: `  krpingd doctor
  krpingd doctor --listen
  krpingd doctor 192.0.2.2
  krpingd doctor --device roce0 --port 9999 192.0.2.2`,
		Args: func(command *cobra.Command, args []string) error {
			return errors.Join(cobra.MaximumNArgs(1)(command, args), f.check(command, args))
		},
		RunE: action(func(command *cobra.Command, args []string) error {
			set, err := shared.devices()
			if err != nil && !set.Has(shared.device) { // one that cannot be opened is a finding
				return exitError{status: statusUsage, cause: err}
			}
			ctx, stop := untilSignal()
			defer stop()
			return f.run(ctx, command.OutOrStdout(), set, args)
		}),
	}
	flags := command.Flags()
	flags.BoolVar(&f.listen, "listen", false, "answer other hosts' checks until stopped, at ADDR or at every address")
	flags.BoolVar(&f.asJSON, "json", false, "print the findings as one line of JSON")
	flags.Uint16Var(&f.port, "port", 0, fmt.Sprintf("the `PORT` of the listener (default %d), or of a plain server (default 9999, or 7174)", doctor.DefaultPort))
	flags.StringVar(&f.source, "src", "", "check the link from this host's address `ADDR`")
	flags.StringVar(&f.via, "via", "", "if nothing comes back, ask the listener at its other address `ADDR` which direction fails")
	return command
}

// splitPort takes HOST or HOST:PORT.
func (f *doctorFlags) splitPort(arg string) string {
	host, text, err := net.SplitHostPort(arg)
	if port, notPort := strconv.ParseUint(text, 10, 16); err == nil && notPort == nil && port != 0 && f.port == 0 {
		f.port = uint16(port)
		return host
	}
	return arg
}

func (f *doctorFlags) check(command *cobra.Command, args []string) error {
	isLink := len(args) > 0 && !f.listen
	switch hasPort := command.Flags().Changed("port"); {
	case !isLink && f.source+f.via != "":
		return errors.New("--src and --via are for the check of a link, which needs ADDR and no --listen")
	case f.listen && f.asJSON:
		return errors.New("--json is for the end that checks, and the listener has no findings")
	case hasPort && !isLink && !f.listen:
		return errors.New("--port needs ADDR or --listen")
	case hasPort && f.port == 0:
		return errors.New("--port cannot be 0")
	}
	if _, err := inet.ParseAddr(f.source); f.source != "" && err != nil {
		return fmt.Errorf("--src %q is not an IP address", f.source)
	}
	if f.via != "" {
		if err := inet.CheckHost(f.via); err != nil {
			return err
		}
	}
	if len(args) > 0 {
		args[0] = f.splitPort(args[0])
		if err := inet.CheckHost(args[0]); err != nil {
			return err
		}
	}
	if f.listen && f.port == math.MaxUint16 {
		return errors.New("the listener also takes the next port, so --port must be below 65535")
	}
	return nil
}

func (f *doctorFlags) run(ctx context.Context, out io.Writer, set *devices.Set, args []string) (err error) {
	target := doctor.Target{Port: f.port}
	source, _ := inet.ParseAddr(f.source) // it may be left out
	target.Source = source.Unmap()
	for addr, host := range map[*netip.Addr]string{&target.Addr: strings.Join(args, ""), &target.Via: f.via} {
		if host != "" && err == nil {
			*addr, err = inet.LookUp(ctx, "ip", host, 5*time.Second)
		}
	}
	var report *doctor.Report
	switch {
	case err != nil:
	case f.listen:
		return listen(ctx, out, set, target.Addr, cmp.Or(f.port, doctor.DefaultPort))
	case len(args) == 0:
		report = doctor.Host(set)
	default:
		report, err = checkLink(ctx, set, target)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("stopped before the check was over")
	case err != nil:
		return exitError{status: statusUsage, cause: err}
	case f.asJSON:
		encoder := json.NewEncoder(out)
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(report)
	default:
		_, err = io.WriteString(out, report.String())
	}
	if err == nil && report.Verdict == doctor.Failed {
		return exitError{status: statusFailed}
	}
	return err
}

func checkLink(ctx context.Context, set *devices.Set, target doctor.Target) (*doctor.Report, error) {
	if conn := throughDaemon(attach.Request{Op: attach.OpLink, Device: set.Default, Target: target}); conn != nil {
		return attach.Receive[doctor.Report](ctx, conn)
	}
	return doctor.Link(ctx, set, target)
}

func listen(ctx context.Context, out io.Writer, set *devices.Set, addr netip.Addr, port uint16) error {
	if conn := throughDaemon(attach.Request{Op: attach.OpListen, Device: set.Default, Target: doctor.Target{Addr: addr, Port: port}}); conn != nil {
		return attach.Pipe(ctx, conn, nil, out)
	}
	listener, err := doctor.Listen(ctx, set, addr, port)
	if err != nil {
		return err
	}
	listener.ServeTo(ctx, out)
	return nil
}

// throughDaemon returns a daemon that holds the port of roce0, if the request may need that. Otherwise it returns nil.
func throughDaemon(r attach.Request) *attach.Conn {
	if r.Op != attach.OpAgent && r.Device != "" && r.Device != devices.SoftwareRoCE || r.Target.Addr.IsLoopback() {
		return nil
	}
	conn, err := attach.Dial(r)
	if err != nil && !errors.Is(err, attach.ErrNoDaemon) && r.Device == devices.SoftwareRoCE {
		fmt.Fprintln(os.Stderr, "krpingd: going on without the daemon, which may hold UDP port 4791:", err)
	}
	return conn
}
