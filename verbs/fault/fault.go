// Package fault makes any provider of package verbs go wrong on purpose.
//
// An [Injector] serves one end of one test. The test opens its device through it, and tells it where
// each iteration stands. The fault then happens in the device's objects, where the test meets it as
// it would a real one. A nil Injector injects nothing.
package fault

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
)

// Kind is what goes wrong.
type Kind string

// The faults of an iteration.
const (
	// Corrupt flips a bit in the payload that this end receives.
	Corrupt Kind = "corrupt"
	// Disconnect cuts the connections.
	Disconnect Kind = "disconnect"
	// Stall makes this end's queues fall silent: nothing is sent, completed or reported.
	Stall Kind = "stall"
	// BadRKey changes the next remote key that this end uses, or sends in a short message.
	BadRKey Kind = "bad_rkey"
)

// The faults of setting up and ending.
const (
	// Reject rejects a request, or makes a connect end as if it had been.
	Reject Kind = "reject"
	// LoseDisconnect keeps the end of a connection from being reported.
	LoseDisconnect Kind = "lose_disconnect"
	// NoRegister makes memory registration give EOPNOTSUPP.
	NoRegister Kind = "no_register"
	// NoDevice makes [Injector.Open] give ENODEV.
	NoDevice Kind = "no_device"
)

func (k Kind) hasIteration() bool {
	return slices.Contains([]Kind{Corrupt, Disconnect, Stall, BadRKey}, k)
}

// A Fault is what goes wrong, and in which iteration, from 0. Its zero value is none.
type Fault struct {
	Kind      Kind
	Iteration uint64
}

// Parse reads KIND or KIND@N.
func Parse(text string) (Fault, error) {
	name, number, timed := strings.Cut(text, "@")
	f := Fault{Kind: Kind(strings.ToLower(name))}
	if !f.Kind.hasIteration() && !slices.Contains([]Kind{Reject, LoseDisconnect, NoRegister, NoDevice}, f.Kind) {
		return Fault{}, errno.Errorf(unix.EINVAL,
			"there is no fault %.40q: use corrupt, disconnect, stall, bad_rkey, reject, lose_disconnect, no_register or no_device", name)
	}
	var err error
	f.Iteration, err = strconv.ParseUint(number, 10, 63)
	if timed && err != nil {
		return Fault{}, errno.Errorf(unix.EINVAL, "the fault's @%.40s is not the number of an iteration", number)
	}
	if f.Iteration > 0 && !f.Kind.hasIteration() {
		return Fault{}, errno.Errorf(unix.EINVAL, "the fault %s belongs to no iteration: leave out the @%d", f.Kind, f.Iteration)
	}
	return f, nil
}

// String is what Parse reads.
func (f Fault) String() string {
	if f.Kind.hasIteration() {
		return fmt.Sprintf("%s@%d", f.Kind, f.Iteration)
	}
	return string(f.Kind)
}
