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
)

// ReadFile is Read for a file, which its errors name.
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

// Outputs are where a report will go. They are opened first, so that no long run ends at a folder that is missing.
type Outputs []*output

type output struct {
	file  *os.File
	info  fs.FileInfo
	write func(*Report, io.Writer) error
	// isEmpty says that the file was made for the report, and has none yet.
	isEmpty bool
}

// Open takes paths, each of which may be empty, or "-" for standard output. It leaves what is in the files.
func Open(jsonPath, htmlPath, junitPath string) (outputs Outputs, err error) {
	writers := []func(*Report, io.Writer) error{(*Report).WriteJSON, (*Report).WriteHTML, (*Report).WriteJUnit}
	for i, path := range []string{jsonPath, htmlPath, junitPath} {
		if path == "" {
			continue
		}
		o := &output{file: os.Stdout, write: writers[i]}
		if path != "-" && path != "/dev/stdout" { // which opened anew would not append
			_, absent := os.Lstat(path)
			o.isEmpty = absent != nil
			o.file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
		}
		if err == nil {
			o.info, err = o.file.Stat()
		}
		if err == nil && o.info.Mode()&fs.ModeCharDevice == 0 && outputs.has(o.info) {
			err = fmt.Errorf("two reports would go to %s", o.file.Name())
		}
		if o.file != nil {
			outputs = append(outputs, o)
		}
		if err != nil {
			outputs.Close()
			return nil, fmt.Errorf("cannot write the report: %w", err)
		}
	}
	return outputs, nil
}

func (all Outputs) has(file fs.FileInfo) bool {
	return slices.ContainsFunc(all, func(o *output) bool { return os.SameFile(o.info, file) })
}

// ColumnsOf returns the width of a terminal, or 0 if the file is none.
func ColumnsOf(file *os.File) int {
	columns, _, err := term.GetSize(int(file.Fd()))
	if err != nil || os.Getenv("TERM") == "dumb" {
		return 0
	}
	return cmp.Or(columns, 80)
}

// Write writes each form, and the summary. That goes to standard error if a report has standard output.
func (all Outputs) Write(r *Report) (err error) {
	for _, o := range all {
		var failure error
		if o.info.Mode().IsRegular() && o.file != os.Stdout {
			failure = o.file.Truncate(0)
		}
		if failure == nil {
			failure = o.write(r, o.file)
		}
		o.isEmpty = o.isEmpty && failure != nil
		err = errors.Join(err, failure)
	}
	to := os.Stdout
	if stdout, unknown := to.Stat(); unknown == nil && all.has(stdout) {
		to = os.Stderr
	}
	const logColumns = 120
	columns := ColumnsOf(to)
	return errors.Join(err, r.WriteText(to, Terminal{Columns: cmp.Or(columns, logColumns), HasColour: columns > 0 && os.Getenv("NO_COLOR") == ""}))
}

// Close removes the files that were made for a report that never came.
func (all Outputs) Close() {
	for _, o := range all {
		if o.file != os.Stdout {
			_ = o.file.Close()
		}
		if o.isEmpty {
			_ = os.Remove(o.file.Name())
		}
	}
}
