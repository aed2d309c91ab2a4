// Package finding has the vocabulary that the doctor, fabric and the mesh share: the causes of faults, a finding
// with its cure, and the verdict that follows from a list of findings. It does no I/O.
package finding

import "slices"

// A Cause is a kind of fault. Scripts depend on these words.
type Cause string

// The causes of errors.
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

// The causes of warnings.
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

// Severity says whether a finding fails the check.
type Severity string

// The severities.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
)

// Severity returns the severity of every finding that has this cause.
func (c Cause) Severity() Severity {
	warnings := []Cause{MTUMismatch, Memlock, SameSubnet, PCIeDegraded, FarNUMA, LinkErrors, Differs, Congestion, Intermittent}
	if slices.Contains(warnings, c) {
		return Warning
	}
	return Error
}
