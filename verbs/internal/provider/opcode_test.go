package provider

import (
	"math"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEveryOpcodeHasARowThatMakesSense(t *testing.T) {
	for value := range math.MaxUint8 + 1 {
		op := verbs.Opcode(value)
		row, named := Op(op), !strings.HasPrefix(op.String(), "code ")
		for rule, holds := range map[string]bool{
			"has a row if and only if it has a name":  (*row != OpInfo{}) == named,
			"can be posted, unless it is a receive":   row.IsPostable() == (named && op != verbs.OpRecv),
			"is not a transfer and a change of a key": !row.IsTransfer || !row.ChangesKey,
			"touches the peer if it is a transfer":    row.IsTransfer == (row.UsesReceive || row.RemoteAccess != 0),
			"has a place for its response":            !row.HasResponse || row.IsTransfer && row.FillsLocal(),
			"has a receive for its immediate data":    !row.HasImmediate || row.UsesReceive,
			"has memory for the key that it grants":   !row.GrantsKey || row.ChangesKey && row.OneSGE,
		} {
			if !holds {
				t.Errorf("%v breaks the rule that an opcode %s: %+v", op, rule, *row)
			}
		}
	}
}
