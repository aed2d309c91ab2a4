package tree

import (
	"cmp"
	"context"
	"strconv"
	"strings"

	"github.com/rs/zerolog"

	"github.com/krpingd/krpingd/procfs"
)

func (t tree) datDir() procfs.Dir {
	return procfs.FixedDir(map[string]procfs.Node{
		"registry": procfs.File{Snapshot: t.Adapters.Listing, Write: t.changeRegistry},
		"objects":  procfs.File{Snapshot: t.Adapters.Objects},
	})
}

func (t tree) changeRegistry(_ context.Context, line string) (err error) {
	verb := cmp.Or(strings.Fields(line)...)
	switch rest := strings.TrimSpace(strings.TrimPrefix(line, verb)); {
	case strings.HasPrefix(verb, "#"): // a later one is for dat.conf's grammar to find
	case verb == "add" && rest != "":
		err = t.Adapters.Add(rest)
	case verb == "remove" && rest != "":
		if name, notQuoted := strconv.Unquote(rest); notQuoted == nil {
			rest = name
		}
		err = t.Adapters.ExplainUnknown(t.Adapters.Remove(rest))
	default:
		return t.badWord("dat/registry", line, "add DAT_CONF_LINE or remove NAME")
	}
	if err != nil {
		t.Log.Add(zerolog.WarnLevel, 0, "krpingd: dat/registry: "+err.Error())
	}
	return err
}
