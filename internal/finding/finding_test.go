package finding

import (
	"encoding/json"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestTheVerdictFollowsFromTheWorstFinding(t *testing.T) {
	var l List
	testenv.Equal(t, "with no finding", l.Verdict(), Passed)
	l.Add(Finding{Cause: Memlock, Text: "a"}, Finding{Cause: Memlock, Text: "a"})
	testenv.Equal(t, "with a warning", l.Verdict(), Warned)
	l.Add(Finding{Cause: Loss, Hosts: []string{"n1", "n1"}, Text: "b\n", Cure: NewCure(BothHosts, "Look", "ping %s", "a b")})
	testenv.Equal(t, "with an error", l.Verdict(), Failed)
	text, err := json.Marshal(l.ForReport())
	testenv.Must(t, err)
	testenv.Equal(t, "the report", string(text),
		`[{"cause":"loss","severity":"error","hosts":["n1"],"text":"b\\x0a","cure":"ping 'a b'  # on both hosts. Look"},`+
			`{"cause":"memlock","severity":"warning","text":"a","cure":""}]`)
}

func TestACureNamesItsPlace(t *testing.T) {
	for want, cure := range map[string]Cure{
		"true":                     NewCure(Here, "", "true"),
		"true  # Look":             NewCure(Here, "Look", "true").NarrowedTo("n1"),
		"true  # on n1":            NewCure(BothHosts, "", "true").NarrowedTo("n1"),
		"true  # on n2. Look":      NewCure("n2", "Look", "true").NarrowedTo("n1"),
		"true  # on __reboot_. _x": NewCure("$(reboot)", ";x", "true"),
	} {
		testenv.Equal(t, "the cure", cure.String(), want)
		var stored Cure
		testenv.Must(t, stored.UnmarshalText([]byte(want)))
		testenv.Equal(t, "the stored cure", stored.String(), want)
	}
}
