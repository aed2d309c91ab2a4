package finding

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/base/escape"
)

// A Finding is one fault.
type Finding struct {
	Cause Cause `json:"cause"`
	// Severity may be left empty until the report is made, and is then the usual one of the cause.
	Severity Severity `json:"severity"`
	// Hosts has the host at fault, or both ends of a link. It is empty if no host was shown to be at fault.
	// For the cause NotTested it has the hosts that were not fully tested.
	Hosts []string `json:"hosts,omitempty"`
	// Text has the evidence.
	Text string `json:"text"`
	Cure Cure   `json:"cure"`
	// LargestPacket is the size of the largest IP packet that passes a black hole, if that was measured.
	LargestPacket int `json:"largest_packet,omitempty"`
	// LossRate is the share of packets that are lost, in the worse direction.
	LossRate float64 `json:"loss_rate,omitempty"`
	// TOS or SL is the traffic class that has the fault, if the fault was seen only in that class.
	TOS *uint8 `json:"tos,omitempty"`
	SL  *uint8 `json:"sl,omitempty"`
	// Endpoints names the ports at fault, in a test of a cluster.
	Endpoints []string `json:"endpoints,omitempty"`
	// Devices names the parts at fault inside a host: a NIC by its name, and a GPU or a PCIe bridge by its address.
	Devices []string `json:"devices,omitempty"`
	// Links and Switches name the parts of the network that are at fault, or that the counts cannot tell apart.
	Links    []Link   `json:"links,omitempty"`
	Switches []string `json:"switches,omitempty"`
	// Rail is the rail of those links and switches, and Place has them in words.
	Rail  string `json:"rail,omitempty"`
	Place string `json:"place,omitempty"`
	// FlowShare, unless 0, is the share of the flows through that part that have the fault.
	FlowShare float64 `json:"flow_share,omitempty"`
	// IsShared says that the fault is in one of the Hosts or between them, and that the tests cannot tell which.
	// It is also set if the fault may be in the user's command.
	IsShared bool `json:"shared,omitempty"`
	// Load is the traffic pattern under which the fault was seen, and Time is when it was first seen. Only a load test sets them.
	Load string    `json:"load,omitempty"`
	Time time.Time `json:"time,omitzero"`
	// EarlierCause is set if a retest could not have found an earlier error again. It is the cause of that error.
	EarlierCause Cause `json:"earlier_cause,omitempty"`
	// FirstGbps is set for a decline under load. It is the figure before the decline, which a retest must reach again.
	FirstGbps float64 `json:"first_gbps,omitempty"`
	// Change is set if the findings were compared with those of an earlier report.
	Change Change `json:"change,omitempty"`
}

// A Change says whether an earlier report had the same finding.
type Change string

// The changes.
const (
	IsNew   Change = "new"
	Remains Change = "remains"
)

// A Link is one direction of a cable. Each end is a switch or a host. The ports are known only on InfiniBand.
type Link struct {
	From     string `json:"from"`
	To       string `json:"to"`
	FromPort int    `json:"from_port,omitempty"`
	ToPort   int    `json:"to_port,omitempty"`
}

// Reverse returns the other direction of the cable.
func (l Link) Reverse() Link { return Link{l.To, l.From, l.ToPort, l.FromPort} }

func withPort(name string, port int) string {
	if port == 0 {
		return name
	}
	return fmt.Sprintf("%s port %d", name, port)
}

func (l Link) String() string {
	return fmt.Sprintf("the link from %s to %s", withPort(l.From, l.FromPort), withPort(l.To, l.ToPort))
}

// Cable describes both directions.
func (l Link) Cable() string {
	return fmt.Sprintf("the cable between %s and %s", withPort(l.From, l.FromPort), withPort(l.To, l.ToPort))
}

// New returns a finding about the given hosts.
func New(cause Cause, hosts []string, cure Cure, text string) Finding {
	return Finding{Cause: cause, Severity: cause.usualSeverity(), Hosts: hosts, Text: text, Cure: cure}
}

// As returns the finding with another severity.
func (f Finding) As(severity Severity) Finding {
	f.Severity = severity
	return f
}

// Level returns the severity of the finding.
func (f Finding) Level() Severity { return cmp.Or(f.Severity, f.Cause.usualSeverity()) }

// IsError reports whether the finding fails a check.
func (f Finding) IsError() bool { return f.Level() == Error }

// Format returns the finding for people, in two lines. highlight is given the words that begin it, and may be nil.
func (f Finding) Format(highlight func(string) string) string {
	label := fmt.Sprintf("%s %s:", f.Level(), f.Cause)
	if f.Change != "" {
		label = fmt.Sprintf("%s %s (%s):", f.Level(), f.Cause, f.Change)
	}
	if highlight != nil {
		label = highlight(label)
	}
	return fmt.Sprintf("%s %s\n  %v\n", label, f.Text, f.Cure)
}

// Verdict sums up a list of findings.
type Verdict string

// The verdicts.
const (
	Passed Verdict = "passed"
	Warned Verdict = "warned"
	Failed Verdict = "failed"
	// Incomplete means that no fault was found, but that something in scope could not be tested.
	Incomplete Verdict = "incomplete"
)

// Status returns the exit status of a check. If isStrict is set, a warning counts as a failure.
func (l List) Status(isStrict bool) int {
	const failed, incomplete = 1, 3
	hasWarning := slices.ContainsFunc(l, func(f Finding) bool { return f.Level() == Warning })
	switch verdict := l.Verdict(); {
	case verdict == Failed || isStrict && hasWarning:
		return failed
	case verdict == Incomplete:
		return incomplete
	}
	return 0
}

// A List is the findings of one check.
type List []Finding

// Has reports whether any finding has one of the causes.
func (l List) Has(causes ...Cause) bool {
	return slices.ContainsFunc(l, func(f Finding) bool { return slices.Contains(causes, f.Cause) })
}

// Add appends each finding that does not repeat the text of an earlier one. Texts repeat if both ends of a link are one host.
func (l *List) Add(findings ...Finding) {
	for _, f := range findings {
		if !slices.ContainsFunc(*l, func(earlier Finding) bool { return earlier.Text == f.Text }) {
			*l = append(*l, f)
		}
	}
}

// Verdict returns the verdict of the most severe finding.
func (l List) Verdict() Verdict {
	switch {
	case slices.ContainsFunc(l, Finding.IsError):
		return Failed
	case l.Has(NotTested):
		return Incomplete
	case len(l) > 0:
		return Warned
	}
	return Passed
}

// ForReport returns the findings with the errors first. Each has its severity, and its text is safe for a terminal.
// The result is never nil, so that its JSON is always an array.
func (l List) ForReport() List {
	sorted := make(List, 0, len(l))
	for _, severity := range []Severity{Error, Gap, Warning} {
		for _, f := range l {
			if f.Level() == severity {
				f.Severity, f.Text, f.Hosts = severity, escape.Line(f.Text), slices.Compact(slices.Clone(f.Hosts))
				sorted = append(sorted, f)
			}
		}
	}
	return sorted
}
