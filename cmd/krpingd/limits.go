package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strconv"
	"sync"

	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/base/cmdline"
	"github.com/krpingd/krpingd/internal/base/headroom"
	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/session/guard"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// limitFlags are every command's, since a server with no mount has clients too.
type limitFlags struct {
	sessions, handshakes, log, sessionLog, metricNames amount
	// memory and history are 0 unless they were given, because their defaults depend on room.
	memory, history amount
	room            func() *headroom.Headroom
}

func (l *limitFlags) declare(flags *pflag.FlagSet) {
	defaults := session.DefaultLimits()
	*l = limitFlags{
		sessions: amount(defaults.Live), sessionLog: amount(defaults.LogSize), handshakes: iwarp.DefaultMaxHandshakes,
		log: kmsg.DefaultSize, metricNames: 1000, room: sync.OnceValue(headroom.Measure),
	}
	flags.Var(&l.sessions, "max-sessions", "the most live sessions")
	flags.Var(&l.memory, "max-memory", "the most bytes of buffers and queues, in all sessions together")
	flags.Lookup("max-memory").DefValue = "half of what the machine, the cgroup and ulimit allow"
	flags.Var(&l.handshakes, "max-handshakes", "the most connections that a software listener lets be in their handshake")
	flags.Var(&l.history, "max-history", "the most finished sessions to keep")
	flags.Lookup("max-history").DefValue = fmt.Sprint(defaults.History, ", or fewer with little memory")
	flags.Var(&l.log, "max-log", "the most bytes in kmsg")
	flags.Var(&l.sessionLog, "max-session-log", "the most bytes in the log of each session")
	flags.Var(&l.metricNames, "max-metric-names", "the most session names that have metrics of their own")
}

func (l *limitFlags) ofSessions() session.Limits {
	limits := session.DefaultLimits()
	// By default, finished sessions with full logs may take a quarter of the memory.
	const resultSize = 4 << 10
	historyThatFits := max(int(l.room().Bytes()/4)/(limits.LogSize+resultSize), 1)
	limits.History = cmp.Or(int(l.history), min(limits.History, historyThatFits))
	limits.Live, limits.LogSize = int(l.sessions), int(l.sessionLog)
	return limits
}

// newGuard allows for an IPv4 and an IPv6 listener in each session, and for the data ports of one kdapltest.
func (l *limitFlags) newGuard() *guard.Guard {
	memory := cmp.Or(int64(l.memory), l.room().Bytes()/2)
	return guard.New(memory, 2*min(int64(l.sessions), math.MaxInt32)+1024).Within(l.room())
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
