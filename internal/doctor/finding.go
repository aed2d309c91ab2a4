package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// A Cause is a kind of fault. Scripts depend on these words.
type Cause string

// The causes of errors.
const (
	Unreachable    Cause = "unreachable"
	Blocked        Cause = "blocked"
	OneWay         Cause = "one_way"
	MTUBlackHole   Cause = "mtu_black_hole"
	Loss           Cause = "loss"
	BadPath        Cause = "bad_path"
	WrongInterface Cause = "wrong_interface"
	Corruption     Cause = "corruption"
	PortDown       Cause = "port_down"
	NoAddress      Cause = "no_address"
	NoDriver       Cause = "no_driver"
	SoftwareOnly   Cause = "software_only"
	GIDMismatch    Cause = "gid_mismatch"
	NoListener     Cause = "no_listener"
	Unexplained    Cause = "unexplained"
	// These two need a whole cluster to be seen.
	Slow             Cause = "slow"
	DuplicateAddress Cause = "duplicate_address"
)

// The causes of warnings.
const (
	MTUMismatch  Cause = "mtu_mismatch"
	Memlock      Cause = "memlock"
	SameSubnet   Cause = "same_subnet"
	PCIeDegraded Cause = "pcie_degraded"
	FarNUMA      Cause = "far_numa"
	LinkErrors   Cause = "link_errors"
	// Only the test of a whole cluster gives these warnings.
	Differs      Cause = "differs"
	Congestion   Cause = "congestion"
	Intermittent Cause = "intermittent"
)

// Severity says whether a finding fails the check.
type Severity string

// The severities.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
)

// Severity is fixed by the cause.
func (c Cause) Severity() Severity {
	if slices.Contains([]Cause{MTUMismatch, Memlock, SameSubnet, PCIeDegraded, FarNUMA, LinkErrors, Differs, Congestion, Intermittent}, c) {
		return Warning
	}
	return Error
}

// A Finding is one fault. Scripts depend on its JSON, so fields are only ever added.
type Finding struct {
	Cause    Cause    `json:"cause"`
	Severity Severity `json:"severity"`
	Hosts    []string `json:"hosts,omitempty"`
	// Text has the evidence.
	Text string `json:"text"`
	// Cure is one line for a shell. What no command can do is in its comment.
	Cure string `json:"cure"`
	// LargestPacket is the size of the largest IP packet that passes a black hole, if that was measured.
	LargestPacket int `json:"largest_packet,omitempty"`
	// LossRate is the share of packets that are lost, in the worse direction.
	LossRate float64 `json:"loss_rate,omitempty"`
}

// CureOn returns the cure of a link's fault, once that is known to lie with its near end.
func (f Finding) CureOn(host string) string {
	return strings.NewReplacer("# on both hosts", "# on "+host, "# at both ends", "# on "+host).Replace(f.Cure)
}

// Verdict sums up the findings.
type Verdict string

// The verdicts.
const (
	Passed Verdict = "passed"
	Warned Verdict = "warned"
	Failed Verdict = "failed"
)

// A Report is the outcome of a check.
type Report struct {
	Format   int       `json:"format"`
	Verdict  Verdict   `json:"verdict"`
	Findings []Finding `json:"findings"`
	// Checks says, for people, what was looked at and what could not be.
	Checks []string `json:"checks"`
}

func newReport() *Report {
	return &Report{Format: 1, Verdict: Passed, Findings: []Finding{}, Checks: []string{}}
}

func (r *Report) note(format string, args ...any) {
	r.Checks = append(r.Checks, escape.Line(fmt.Sprintf(format, args...)))
}

// add keeps the errors before the warnings.
func (r *Report) add(f Finding) {
	f.Severity, f.Text, f.Cure, f.Hosts = f.Cause.Severity(), escape.Line(f.Text), escape.Line(f.Cure), slices.Compact(slices.Clone(f.Hosts))
	if slices.ContainsFunc(r.Findings, func(old Finding) bool { return old.Text == f.Text }) { // as when both ends are one host
		return
	}
	at := slices.IndexFunc(r.Findings, func(old Finding) bool { return old.Severity == Warning })
	if at < 0 || f.Severity == Warning {
		at = len(r.Findings)
	}
	r.Findings, r.Verdict = slices.Insert(r.Findings, at, f), Warned
	if r.Findings[0].Severity == Error {
		r.Verdict = Failed
	}
}

func (r *Report) has(causes ...Cause) bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return slices.Contains(causes, f.Cause) })
}

// String is the report for people.
func (r *Report) String() string {
	var text strings.Builder
	for _, check := range r.Checks {
		text.WriteString(check + "\n")
	}
	for _, f := range r.Findings {
		fmt.Fprintf(&text, "\n%s %s: %s\n  %s\n", f.Severity, f.Cause, f.Text, f.Cure)
	}
	return text.String() + "\n" + string(r.Verdict) + "\n"
}

// Cure returns a line for a shell. Each name in the command is quoted, since it may be a peer's.
func Cure(comment, command string, names ...string) string {
	words := make([]any, len(names))
	for i, name := range names {
		words[i] = escape.Word(name)
	}
	// An interactive zsh has no comments, so this one must be harmless as words too.
	comment = strings.Map(func(r rune) rune {
		if strings.ContainsRune("`$;&|<>()\\'\"!*?[]{}", r) {
			return '_'
		}
		return r
	}, comment)
	return fmt.Sprintf(command, words...) + "  # " + comment
}
