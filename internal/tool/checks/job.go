// Package checks has the command lines of the doctor and of fabric, and runs them as sessions of a daemon.
package checks

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/internal/session"
)

// Env is what a check needs from the daemon that runs it.
type Env struct {
	Prober *probe.Prober
	// IsGuest says that the user has fewer rights than the daemon.
	IsGuest bool
}

// parseLine reads the words of a write to a check's file. declare adds the check's own flags.
// It returns the options that it understood even of a bad line.
func parseLine(words []string, device *string, declare func(*pflag.FlagSet)) (*pflag.FlagSet, harness.Options, error) {
	options, flags := harness.NewOptions(harness.LongFlag), pflag.NewFlagSet("", pflag.ContinueOnError)
	words, err := cmdline.TakeLongFlags(options.SessionFlags(), words)
	if err != nil {
		return nil, options, err
	}
	flags.SetOutput(io.Discard)
	flags.StringVar(device, "device", *device, "")
	declare(flags)
	return flags, options, flags.Parse(words)
}

// badCommand gives an error the errno of a bad command. It returns nil for nil.
func badCommand(err error) error {
	if err == nil {
		return nil
	}
	return errno.Wrap(unix.EINVAL, err)
}

// A job is a check as a [session.Job].
type job struct {
	run func(ctx context.Context, s *session.Session) error

	mu       sync.Mutex
	progress session.Progress
}

func (j *job) Run(ctx context.Context, s *session.Session) error { return j.run(ctx, s) }
func (*job) Latency() *session.Latency                           { return nil }

func (j *job) Progress() session.Progress {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.progress
}

// conclude logs a report, puts it into the session's result, and returns the error for its verdict.
func (j *job) conclude(s *session.Session, text string, report json.RawMessage, findings finding.List) error {
	for line := range strings.Lines(text) {
		if line := strings.TrimRight(line, "\n"); line != "" {
			s.Log(line)
		}
	}
	j.mu.Lock()
	j.progress.Report = report
	j.mu.Unlock()
	if findings.Verdict() != finding.Failed {
		return nil
	}
	err := errno.Errorf(unix.EREMOTEIO, "%s: %s", findings[0].Cause, findings[0].Text)
	if len(findings) > 1 {
		err = fmt.Errorf("%w The report has %d findings", err, len(findings))
	}
	return err
}
