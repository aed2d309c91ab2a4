package report

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/term"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// ReadFile returns the report in a file.
func ReadFile(path string) (*Report, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	r, err := Read(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

// ReadBaseline returns the report in a file or, if that report has kept an earlier baseline, the earlier one.
func ReadBaseline(path string) (*Report, error) {
	r, err := ReadFile(path)
	if err != nil {
		return nil, err
	}
	return cmp.Or(r.Baseline, r), nil
}

// Paths are the values of the flags that name a report. Each may be empty, or "-" for standard output.
type Paths struct{ JSON, HTML, JUnit, BadHosts, GoodHosts string }

// Inputs are the files that a run reads, and that no report may overwrite. Each may be empty.
type Inputs struct {
	Baseline, Retested    string
	HostLists, Topologies []string
	// RemoteShell has the program, and each of its arguments, since one of those may be a script.
	RemoteShell []string
}

// Outputs are where a report will go. They are checked first, so that no long run ends at a folder that is missing.
type Outputs []output

type output struct {
	*osutil.Output
	flag, path string
	write      func(*Report, io.Writer) error
	// replacesBaseline says that the file is also the baseline of this run.
	replacesBaseline bool
}

// Open leaves the files as they are, and creates none. The caller must call Close.
func Open(paths Paths, inputs Inputs) (all Outputs, err error) {
	for _, o := range []output{
		{flag: jsonFlag, path: paths.JSON, write: (*Report).WriteJSON},
		{flag: "--html", path: paths.HTML, write: (*Report).WriteHTML},
		{flag: "--junit", path: paths.JUnit, write: (*Report).WriteJUnit},
		{flag: "--bad-hosts", path: paths.BadHosts, write: (*Report).writeBadHosts},
		{flag: "--good-hosts", path: paths.GoodHosts, write: (*Report).writeGoodHosts},
	} {
		if o.path == "" {
			continue
		}
		if err := o.open(all, inputs); err != nil {
			all.Close()
			return nil, fmt.Errorf("cannot write the report of %s: %w", o.flag, err)
		}
		all = append(all, o)
	}
	return all, nil
}

const jsonFlag = "--json"

func (o *output) open(earlier Outputs, inputs Inputs) (err error) {
	if o.path == "-" {
		o.path = "/dev/stdout"
	}
	if o.Output, err = osutil.FindOutput(o.path); err != nil {
		return err
	}
	for _, other := range earlier {
		if o.CollidesWith(other.Output) {
			return fmt.Errorf("two reports would go to %s, which is also the file of %s: give each its own file", o.path, other.flag)
		}
	}
	var input string
	switch {
	case slices.ContainsFunc(inputs.HostLists, o.Overwrites):
		input = "the list of hosts"
	case o.Overwrites(inputs.Retested): // A retest leaves out most hosts, so their results would be lost.
		input = "the report that is retested"
	case slices.ContainsFunc(inputs.Topologies, o.Overwrites):
		input = "the topology"
	case slices.ContainsFunc(inputs.RemoteShell, o.Overwrites):
		input = "the remote shell"
	case o.Overwrites(inputs.Baseline) && o.flag != jsonFlag: // a JSON report is the next run's baseline
		input = "the baseline"
	default:
		o.replacesBaseline = o.Overwrites(inputs.Baseline)
		return o.Open()
	}
	return fmt.Errorf("it would overwrite %s, which is %s: give the report another file", o.path, input)
}

func (all Outputs) has(file fs.FileInfo) bool {
	return slices.ContainsFunc(all, func(o output) bool { return o.Is(file) })
}

// ColumnsOf returns the width of a terminal, or 0 if the file is none.
func ColumnsOf(file *os.File) int {
	columns, _, err := term.GetSize(int(file.Fd()))
	if err != nil || os.Getenv("TERM") == "dumb" {
		return 0
	}
	return cmp.Or(columns, 80)
}

// Write writes each form of the report.
// If a run has not passed and its report replaces its baseline, the report keeps that baseline within it.
// A second try can then not hide a regression.
func (all Outputs) Write(r, baseline *Report) (err error) {
	for _, o := range all {
		written := *r
		if o.replacesBaseline && r.Findings.Status(false) != 0 {
			written.Baseline = baseline
		}
		err = errors.Join(err, o.Write(func(to io.Writer) error { return o.write(&written, to) }))
	}
	return err
}

// LogColumns is the width of a summary that goes to no terminal.
const LogColumns = 120

// WriteSummary writes the summary to standard output, or to standard error if a report has standard output.
func (all Outputs) WriteSummary(r *Report, isQuiet bool) error {
	to := os.Stdout
	if stdout, unknown := to.Stat(); unknown == nil && all.has(stdout) {
		to = os.Stderr
	}
	columns := ColumnsOf(to)
	terminal := Terminal{Columns: cmp.Or(columns, LogColumns), HasColour: columns > 0 && os.Getenv("NO_COLOR") == "", IsQuiet: isQuiet}
	return r.WriteText(to, terminal)
}

// Close closes the pipes and the devices.
func (all Outputs) Close() {
	for _, o := range all {
		_ = o.Close()
	}
}
