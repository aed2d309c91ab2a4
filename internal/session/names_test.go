package session

import (
	"fmt"
	"testing"

	"github.com/krpingd/krpingd/internal/kmsg"
	"github.com/krpingd/krpingd/internal/testenv"
)

const alice, bob, monitor User = 70001, 70002, 70003

func tableWithHistory(t *testing.T, history int) (table *Table, finish func(User, string) *Session) {
	limits := DefaultLimits()
	limits.History = history
	table = NewTable(kmsg.New(kmsg.DefaultSize, nil), limits)
	t.Cleanup(table.Close)
	return table, func(user User, name string) *Session {
		s := table.Start(Spec{Name: name, User: user, Job: Refusal{}})
		<-s.Done()
		return s
	}
}

func TestANameLeadsToTheReadersOwnSession(t *testing.T) {
	table, finish := tableWithHistory(t, 2)
	hers := finish(alice, "test")
	testenv.Equal(t, "the monitor's session while one user has the name", table.ByName(monitor, "test"), hers)

	his := finish(bob, "test")
	testenv.Equal(t, "Alice's session", table.ByName(alice, "test"), hers)
	testenv.Equal(t, "Bob's session", table.ByName(bob, "test"), his)
	testenv.Equal(t, "the monitor's session while two users have the name", table.ByName(monitor, "test"), nil)

	finish(bob, "test")
	testenv.Equal(t, "Alice's session once it has left the history", table.ByName(alice, "test"), nil)
	testenv.Equal(t, "Alice's next session", finish(alice, "test"), table.ByName(alice, "test"))
	table.Clear(alice)
	testenv.Equal(t, "Alice's session once she has cleared it", table.ByName(alice, "test"), nil)
}

func TestNoUserReplacesASessionOfTheStartFile(t *testing.T) {
	table, finish := tableWithHistory(t, 2)
	table.SetStanding([]string{"probe"})
	probe := finish(Self(), "probe")
	his := finish(bob, "probe")
	testenv.Equal(t, "the monitor's session", table.ByName(monitor, "probe"), probe)
	testenv.Equal(t, "Bob's session", table.ByName(bob, "probe"), his)
	finish(bob, "probe")
	testenv.Equal(t, "the monitor's session once it has left the history", table.ByName(monitor, "probe"), nil)
}

func TestTheRecordOfDroppedNamesIsBoundedAndStaysSafe(t *testing.T) {
	table, finish := tableWithHistory(t, 2)
	table.SetStanding([]string{"probe"})
	for i := range maxDroppedNames + 10 {
		finish(alice, fmt.Sprint("n", i))
	}
	finish(alice, "test")
	finish(bob, "test")
	probe := finish(Self(), "probe")
	testenv.Equal(t, "the names remembered", len(table.names.dropped[alice]), maxDroppedNames)
	testenv.Equal(t, "Alice's session", table.ByName(alice, "test"), nil)
	testenv.Equal(t, "the start file's session", table.ByName(alice, "probe"), probe)
}
