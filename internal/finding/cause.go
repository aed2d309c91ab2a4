// Package finding has the vocabulary that the doctor, fabric and the mesh share: the causes of faults, a finding
// with its cure, and the verdict that follows from a list of findings. It does no I/O.
package finding

import (
	"cmp"
	"slices"
)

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
	NoGPUDirect      Cause = "no_gpudirect"
	SlowGPUDirect    Cause = "slow_gpudirect"
	Unexplained      Cause = "unexplained"
)

// These causes are usually warnings.
const (
	MTUMismatch  Cause = "mtu_mismatch"
	Memlock      Cause = "memlock"
	SameSubnet   Cause = "same_subnet"
	PCIeDegraded Cause = "pcie_degraded"
	FarNUMA      Cause = "far_numa"
	FarGPU       Cause = "far_gpu"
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
	warnings := []Cause{MTUMismatch, Memlock, SameSubnet, PCIeDegraded, FarNUMA, FarGPU, LinkErrors, Differs, Congestion, Intermittent}
	switch {
	case c == NotTested:
		return Gap
	case slices.Contains(warnings, c):
		return Warning
	}
	return Error
}

// Words returns the cause as a short phrase, for a reader who does not know the codes.
func (c Cause) Words() string {
	return cmp.Or(map[Cause]string{
		Unreachable: "No answer", Blocked: "RDMA traffic is blocked", OneWay: "Traffic passes in only one direction",
		MTUBlackHole: "Large packets are dropped", Loss: "Packets are lost", BadPath: "Some paths carry nothing",
		WrongInterface: "Packets leave by the wrong interface", Corruption: "Data arrives changed", PortDown: "A port is down",
		NoAddress: "A port has no address", NoDriver: "A NIC has no RDMA driver", SoftwareOnly: "There is no RDMA NIC",
		GIDMismatch: "The RoCE versions do not match", NoListener: "Nothing listens at the far end", Disconnected: "A connection was cut",
		Slow: "Too slow", DuplicateAddress: "Two hosts have the same address", Unexplained: "A test failed for no known reason",
		MTUMismatch: "The MTUs differ", Memlock: "The limit of locked memory is low", SameSubnet: "Several ports share a subnet",
		PCIeDegraded: "The PCIe link is degraded", FarNUMA: "The CPUs are far from the NIC", LinkErrors: "The physical link has errors",
		Differs: "A setting differs from the other hosts", Congestion: "The network is congested", Intermittent: "A fault comes and goes",
		NoGPUDirect: "A NIC cannot reach GPU memory", SlowGPUDirect: "GPU memory is slow", FarGPU: "A NIC has no GPU near it",
		NotTested: "Not tested",
	}[c], string(c))
}
