// Package checks has the command lines of the doctor and of fabric, and runs them as sessions of a daemon.
package checks

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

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
	// CheckOutput returns an error if the daemon must not write a report to a path.
	CheckOutput func(path string) error
}

// DeclareDevice adds --device to a set.
func DeclareDevice(flags *pflag.FlagSet, device *string, byDefault string) {
	flags.StringVar(device, "device", byDefault, "the device `NAME` for tests that name none (or set KRPINGD_DEVICE)")
	cmdline.AllowOnce(flags, "device", "Without --device, doctor, fabric and the mesh use every NIC")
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
	DeclareDevice(flags, device, *device)
	declare(flags)
	err = flags.Parse(words)
	if errors.Is(err, pflag.ErrHelp) {
		err = errors.New(`a file has no help: run "krpingd doctor --help" or "krpingd fabric --help"`)
	}
	return flags, options, err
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
	// began is zero unless the job is running.
	began time.Time
}

func (j *job) Run(ctx context.Context, s *session.Session) error {
	j.mu.Lock()
	j.began = time.Now()
	j.mu.Unlock()
	defer func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.progress.Seconds, j.began = time.Since(j.began).Seconds(), time.Time{}
	}()
	return j.run(ctx, s)
}

func (*job) Latency() *session.Latency { return nil }

func (j *job) Progress() session.Progress {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.began.IsZero() {
		j.progress.Seconds = time.Since(j.began).Seconds()
	}
	return j.progress
}

// conclude logs a report, puts it into the session's result, and returns the error for its verdict.
func (j *job) conclude(s *session.Session, text string, report json.RawMessage, findings finding.List, isStrict bool) error {
	for line := range strings.Lines(text) {
		if line := strings.TrimRight(line, "\n"); line != "" {
			s.Log(line)
		}
	}
	j.mu.Lock()
	j.progress.Report = report
	j.mu.Unlock()
	if findings.Status(isStrict) == 0 {
		return nil
	}
	code := unix.EREMOTEIO
	if findings.Verdict() == finding.Incomplete {
		code = unix.ENODATA
	}
	err := errno.Errorf(code, "%s: %s", findings[0].Cause, findings[0].Text)
	if len(findings) > 1 {
		err = fmt.Errorf("%w The report has %d findings", err, len(findings))
	}
	return err
}
