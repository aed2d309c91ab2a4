package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/rpc"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
	"github.com/krpingd/krpingd/internal/tool/checks"
)

const verdictStatuses = "The exit status is 0 for a pass, 1 for a fault, 2 for a bad command, and 3 if something could not be tested."

func newDoctor(shared *sharedFlags) *cobra.Command {
	var d checks.Doctor
	command := &cobra.Command{
		Use:   "doctor [flags] [ADDR]",
		Short: "Say what is wrong with this host, or with its link to another host",
		Long: `Without ADDR, the doctor checks the settings of this host. With --loopback it also measures the NICs and the GPUs.
With ADDR, it checks the link to that host. Give --ssh to start the far end, or run "krpingd doctor --listen" there.
It can do some of its checks against a krping server with persist, or against "rping -s -P". It changes nothing.

` + verdictStatuses,
		Example: `  krpingd doctor
  krpingd doctor --loopback
  krpingd doctor --ssh 192.0.2.2
  krpingd doctor --listen
  krpingd doctor 192.0.2.2
  krpingd doctor --device roce0 --port 9999 192.0.2.2`,
		Args: func(command *cobra.Command, args []string) error { return d.Accept(command.Flags(), args) },
		RunE: action(func(command *cobra.Command, _ []string) error {
			set, err := shared.devices()
			if err != nil && !set.Has(shared.device) { // A device that cannot be opened is a finding.
				return exitError{status: statusUsage, cause: err}
			}
			ctx, stop := untilSignal()
			defer stop()
			d.Device = shared.device
			return runDoctor(ctx, &d, shared.prober(set), command.OutOrStdout())
		}),
	}
	d.Declare(command.Flags())
	return command
}

const statusIncomplete = 3

var errStoppedEarly = exitError{status: statusIncomplete, cause: errors.New("stopped before the check was over")}

// verdictError returns nil if the findings of a check give the status 0.
func verdictError(findings finding.List, isStrict bool) error {
	if status := findings.Status(isStrict); status != 0 {
		return exitError{status: status}
	}
	return nil
}

func runDoctor(ctx context.Context, d *checks.Doctor, prober *probe.Prober, out io.Writer) error {
	target, err := d.Target(ctx)
	if ctx.Err() != nil {
		return errStoppedEarly
	} else if err != nil {
		return exitError{status: statusUsage, cause: err}
	}
	var daemon rpc.Caller
	mayNeedRoCE := (d.Device == "" || d.Device == devices.SoftwareRoCE) && !target.Addr.IsLoopback() && (d.Listens || target.Addr.IsValid())
	if mayNeedRoCE {
		if conn := daemonWithRoCEPort(ctx, d.Device); conn != nil {
			defer conn.Close()
			daemon = conn
		}
	}
	if d.Listens {
		return listen(ctx, prober, daemon, target, out)
	}
	report, err := d.Examine(ctx, prober, daemon, target)
	switch {
	case err != nil && ctx.Err() != nil:
		return errStoppedEarly
	case err != nil:
		return err
	case d.AsJSON:
		encoder := json.NewEncoder(out)
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(report)
	default:
		_, err = io.WriteString(out, report.String())
	}
	return cmp.Or(err, verdictError(report.Findings, d.IsStrict))
}

// listen runs a listener, as a session of the daemon if there is one. A reader of the output that has stalled loses
// lines, and stalls no check. A reader that has left ends the listener.
func listen(ctx context.Context, prober *probe.Prober, daemon rpc.Caller, own doctor.Target, out io.Writer) error {
	const maxUnwritten = 64
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	lines := make(chan string, maxUnwritten)
	defer close(lines)
	go func() { // A write to a stalled reader cannot be ended, so the process does not wait for it.
		for line := range lines {
			_, _ = fmt.Fprintln(osutil.WatchReader(out, stop), line)
		}
	}()
	log := func(line string) {
		select {
		case lines <- line:
		default:
		}
	}
	if daemon == nil {
		return checks.Listen(ctx, prober, own, log)
	}
	result, err := attach.Run(ctx, daemon, attach.Command{Program: tool.DoctorName, Args: checks.ListenerArgs(own)}, 0, func(o attach.Output) {
		for _, e := range o.Events {
			if e.Level == zerolog.InfoLevel {
				log(e.Line)
			}
		}
	})
	switch {
	case ctx.Err() != nil:
		return nil
	case err == nil && result.State == session.Failed:
		return errors.New(result.Error)
	}
	return errors.New("the daemon in which this ran has ended, or has stopped the listener")
}

// daemonWithRoCEPort returns the daemon that holds the port of roce0, or nil.
func daemonWithRoCEPort(ctx context.Context, device string) *rpc.Conn {
	conn, err := attach.Find(ctx, true)
	if err != nil && !errors.Is(err, attach.ErrNoDaemon) && device == devices.SoftwareRoCE {
		fmt.Fprintln(os.Stderr, "krpingd: going on without the daemon, which may hold UDP port 4791:", err)
	}
	return conn
}
