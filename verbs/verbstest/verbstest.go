// Package verbstest is the conformance suite that every provider of package verbs passes.
package verbstest

import (
	"context"
	"net/netip"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// A Target is a device to test. Both ends of every connection are on it.
type Target struct {
	Device verbs.Device
	// Addr is an address of this machine that the device serves.
	Addr netip.Addr
	// Quirks are the tests to skip, each with the fault of the driver that makes it so. A key is
	// a test's name below that of the caller, such as "RemoteAccess/Write/NoRight".
	Quirks map[string]string
	// ChoosesFlows says that the device must send from the source port that a connection asks for.
	ChoosesFlows bool
}

// A suite is one test's view of the target.
type suite struct {
	*testing.T
	Target
	ctx  context.Context
	info verbs.DeviceInfo
	root string
}

type testCase struct {
	name  string
	needs verbs.Features
	run   func(*suite)
}

// Run runs the suite as subtests. It skips those that need a feature which the device lacks.
func Run(t *testing.T, target Target) {
	root := t.Name() + "/"
	for _, group := range [][]testCase{
		connectionCases(), flowCases(), transferCases(), keyCases(), queueCases(),
		failureCases(), loopCases(), atomicCases(), manualCases(),
	} {
		for _, c := range group {
			t.Run(c.name, func(t *testing.T) {
				s := &suite{T: t, Target: target, ctx: testenv.Context(t), info: target.Device.Info(), root: root}
				if err := s.info.Require(c.needs); err != nil {
					t.Skip(err)
				}
				s.skipQuirk()
				c.run(s)
			})
		}
	}
}

func (s *suite) skipQuirk() {
	if quirk, found := s.Quirks[strings.TrimPrefix(s.Name(), s.root)]; found {
		s.Skip(quirk)
	}
}

func (s *suite) must(err error) {
	s.Helper()
	testenv.Must(s, err)
}

// each runs test as a subtest.
func (s *suite) each(name string, test func(*suite)) {
	s.Run(name, func(t *testing.T) {
		sub := *s
		sub.T, sub.ctx = t, testenv.Context(t)
		sub.skipQuirk()
		test(&sub)
	})
}
