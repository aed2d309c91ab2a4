// Package finding has the vocabulary that the doctor, fabric and the mesh share: the causes of faults, a finding
// with its cure, and the verdict that follows from a list of findings. It does no I/O.
package finding

import "slices"

// A Cause is a kind of fault. Scripts depend on these words.
type Cause string

// These causes are usually errors.
const (
	Unreachable      Cause = "unreachable"
	Blocked          Cause = "blocked"
	OneWay           Cause = "one_way"
	MTUBlackHole     Cause = "mtu_black_hole"
	Loss             Cause = "loss"
	BadPath          Cause = "bad_path"
	WrongInterface   Cause = "wrong_interface"
	Corruption       Cause = "corruption"
	PortDown         Cause = "port_down"
	NoAddress        Cause = "no_address"
	NoDriver         Cause = "no_driver"
	SoftwareOnly     Cause = "software_only"
	GIDMismatch      Cause = "gid_mismatch"
	NoListener       Cause = "no_listener"
	Disconnected     Cause = "disconnected"
	Slow             Cause = "slow"
	DuplicateAddress Cause = "duplicate_address"
	Unexplained      Cause = "unexplained"
)

// These causes are usually warnings.
const (
	MTUMismatch  Cause = "mtu_mismatch"
	Memlock      Cause = "memlock"
	SameSubnet   Cause = "same_subnet"
	PCIeDegraded Cause = "pcie_degraded"
	FarNUMA      Cause = "far_numa"
	LinkErrors   Cause = "link_errors"
	Differs      Cause = "differs"
	Congestion   Cause = "congestion"
	Intermittent Cause = "intermittent"
)

// NotTested is the cause of every finding about something that was in scope and could not be tested.
const NotTested Cause = "not_tested"

// Severity says what a finding does to the verdict.
type Severity string

// The severities.
const (
	Error   Severity = "error"
	Gap     Severity = "incomplete"
	Warning Severity = "warning"
)

func (c Cause) usualSeverity() Severity {
	warnings := []Cause{MTUMismatch, Memlock, SameSubnet, PCIeDegraded, FarNUMA, LinkErrors, Differs, Congestion, Intermittent}
	switch {
	case c == NotTested:
		return Gap
	case slices.Contains(warnings, c):
		return Warning
	}
	return Error
}
