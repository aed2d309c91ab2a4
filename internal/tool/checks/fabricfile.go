package checks

// This file runs fabric as a session of the daemon.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/session"
)

// maxPairsInResult keeps the result of a large cluster from filling the daemon's history. It is all pairs of 64 endpoints.
const maxPairsInResult = 64 * 63

// ParseFabric makes a job of a write to the file fabric.
func ParseFabric(env Env, words []string) (session.Job, harness.Options, error) {
	f, device := new(Fabric), env.Prober.Devices.Default
	flags, options, err := parseLine(words, &device, f.Declare)
	if env.IsGuest { // This comes before any file is opened.
		return nil, options, errGuest("fabric")
	}
	if err == nil {
		err = f.checkPaths(env)
	}
	if err == nil {
		err = f.Accept(flags, append([]string{"fabric"}, words...))
	}
	j := &job{progress: session.Progress{State: session.Running, Test: "fabric"}}
	j.run = func(ctx context.Context, s *session.Session) error { return f.runSession(ctx, s, j, device) }
	return j, options, badCommand(err)
}

// checkPaths keeps a daemon from files that are not where the writer thinks, or that could make the daemon wait.
func (f *Fabric) checkPaths(env Env) error {
	outputs := []string{f.reports.JSON, f.reports.HTML, f.reports.JUnit, f.reports.BadHosts, f.reports.GoodHosts}
	for _, path := range slices.Concat(f.inputs().HostLists, []string{f.baseline, f.retest}, outputs, f.topologies) {
		if path == "" {
			continue
		}
		if path == "-" {
			return errors.New("a session has no standard output: give a file, or read the report in the session's result")
		}
		if !filepath.IsAbs(path) {
			return fmt.Errorf("%s must be an absolute path here, since the daemon has a folder of its own", path)
		}
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() || strings.HasPrefix(path, "/dev/std") {
			return fmt.Errorf("%s is not a plain file", path)
		}
	}
	for _, path := range outputs {
		if path == "" {
			continue
		}
		if err := env.CheckOutput(path); err != nil {
			return err
		}
	}
	return nil
}

func (f *Fabric) runSession(ctx context.Context, s *session.Session, j *job, device string) error {
	outputs, err := f.Open()
	if err != nil {
		return badCommand(err)
	}
	defer outputs.Close()
	s.Ready()
	result, err := f.Test(ctx, device, func(string, int, int) {})
	if errors.Is(err, ErrDeadline) {
		return errno.Tag(err, unix.ETIMEDOUT)
	} else if err != nil {
		return cmp.Or(context.Cause(ctx), badCommand(err))
	}
	written := outputs.Write(result, f.Baseline())
	var summary strings.Builder
	_ = result.WriteText(&summary, report.Terminal{Columns: report.LogColumns, IsQuiet: f.IsQuiet}) // A Builder cannot fail.
	if len(result.Pairs) > maxPairsInResult {
		result.Pairs = nil
	}
	text, err := json.Marshal(result)
	if err != nil {
		return err
	}
	verdict := j.conclude(s, summary.String(), text, result.Findings, f.IsStrict)
	return errors.Join(cmp.Or(context.Cause(ctx), verdict), written)
}
