package main

import (
	"errors"
	"math"
	"strconv"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// limitFlags are every command's, since a server with no mount has clients too.
type limitFlags struct {
	sessions, memory, handshakes, history, log, sessionLog, metricNames amount
}

func (l *limitFlags) declare(flags *pflag.FlagSet) {
	var machine unix.Sysinfo_t
	_ = unix.Sysinfo(&machine) // it fails only for a bad address
	defaults := session.DefaultLimits()
	*l = limitFlags{
		sessions: amount(defaults.Live), history: amount(defaults.History), sessionLog: amount(defaults.LogSize),
		memory:     amount(min(uint64(machine.Totalram)*uint64(machine.Unit)/2, math.MaxInt) &^ (1<<20 - 1)), //nolint:unconvert // it has 32 bits on some machines
		handshakes: iwarp.DefaultMaxHandshakes, log: kmsg.DefaultSize, metricNames: 1000,
	}
	flags.Var(&l.sessions, "max-sessions", "the most live sessions")
	flags.Var(&l.memory, "max-memory", "the most bytes of buffers and queues, in all sessions together")
	flags.Lookup("max-memory").DefValue = "half of the machine's"
	flags.Var(&l.handshakes, "max-handshakes", "the most connections that a software listener lets be in their handshake")
	flags.Var(&l.history, "max-history", "the most finished sessions to keep")
	flags.Var(&l.log, "max-log", "the most bytes in kmsg")
	flags.Var(&l.sessionLog, "max-session-log", "the most bytes in the log of each session")
	flags.Var(&l.metricNames, "max-metric-names", "the most session names that have metrics of their own")
}

func (l *limitFlags) ofSessions() session.Limits {
	limits := session.DefaultLimits()
	limits.Live, limits.History, limits.LogSize = int(l.sessions), int(l.history), int(l.sessionLog)
	return limits
}

// newGuard allows for an IPv4 and an IPv6 listener in each session, and for the data ports of one kdapltest.
func (l *limitFlags) newGuard() *guard.Guard {
	return guard.New(int64(l.memory), 2*min(int64(l.sessions), math.MaxInt32)+1024)
}

// An amount is a number from 1 up, with k, M or G for powers of 1024.
type amount int

const amountUnits = "kMG"

func (*amount) Type() string { return "N" }

func (a *amount) String() string {
	n, unit := int(*a), ""
	for _, next := range amountUnits {
		if n > 1024 && n%1024 == 0 {
			n, unit = n/1024, string(next)
		}
	}
	return strconv.Itoa(n) + unit
}

func (a *amount) Set(text string) error {
	number, unit := cmdline.CutUnit(text)
	n, err := strconv.Atoi(number)
	if err != nil || n < 1 || n > math.MaxInt/unit {
		return errors.New("give a number from 1 up, with k, M or G for powers of 1024")
	}
	*a = amount(n * unit)
	return nil
}
