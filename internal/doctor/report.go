package doctor

import (
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/finding"
)

// A Report is the outcome of a check.
type Report struct {
	Format   int             `json:"format"`
	Verdict  finding.Verdict `json:"verdict"`
	Findings finding.List    `json:"findings"`
	// Checks says, for people, what was examined and what could not be.
	Checks   []string         `json:"checks"`
	Coverage finding.Coverage `json:"coverage"`
	// Loopback has the figures of the check of one host with --loopback.
	Loopback []Cell `json:"loopback,omitempty"`
}

func newReport(findings finding.List, checks []string, coverage finding.Coverage) *Report {
	r := &Report{Format: 1, Verdict: findings.Verdict(), Findings: findings.ForReport(), Checks: []string{}, Coverage: coverage}
	for _, check := range checks {
		r.Checks = append(r.Checks, escape.Line(check))
	}
	return r
}

// String returns the report for people.
func (r *Report) String() string {
	var text strings.Builder
	for _, check := range slices.Concat(r.Checks, r.Coverage.Lines()) {
		text.WriteString(check + "\n")
	}
	if r.Loopback != nil {
		text.WriteString("\n" + formatMatrix(r.Loopback))
	}
	for _, f := range r.Findings {
		text.WriteString("\n" + f.Format(nil))
	}
	return text.String() + "\n" + string(r.Verdict) + "\n"
}
