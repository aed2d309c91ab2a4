package topology

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	slurmConf = "# racks\nSwitchName=top Switches=leaf[1-2]\nswitchname=leaf1 nodes=node[01-02],\\\nnode03 LinkSpeed=400\n" +
		"SwitchName=leaf2 Nodes=node04 # new\n"
	scontrol = "SwitchName=leaf1 Level=0 LinkSpeed=1 Nodes=node[01-03]\nSwitchName=leaf2 Level=0 LinkSpeed=1 Nodes=node04\n" +
		"SwitchName=top Level=1 LinkSpeed=1 Nodes=node[01-04] Switches=leaf[1-2]\n"
	slurmYAML = `---
- topology: blocks
  block: {blocks: [{block: b1, nodes: "node[01-04]"}]}
- topology: tree
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: leaf[1-2]
      - switch: leaf1
        nodes: node[01-03]
      - switch: leaf2
        nodes: node04
`
)

func testFile(t testing.TB, name string) string {
	text, err := os.ReadFile(filepath.Join("testdata", name))
	testenv.Must(t, err)
	return string(text)
}

func readTexts(t *testing.T, texts ...string) (Files, error) {
	var paths []string
	for i, text := range texts {
		paths = append(paths, filepath.Join(t.TempDir(), fmt.Sprint(i)))
		testenv.Must(t, os.WriteFile(paths[i], []byte(text), 0o600))
	}
	return ReadFiles(paths)
}

// asSaved returns the forms in which people save a text.
func asSaved(t *testing.T, text, warning string) map[string]string {
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	testenv.Must(t, err)
	return map[string]string{
		"clean": text, "CRLF": strings.ReplaceAll(text, "\n", "\r\n"), "CR": strings.ReplaceAll(text, "\n", "\r"), "BOM": "\ufeff" + text,
		"UTF-16": wide, "upper case": strings.ToUpper(text), "lower case": strings.ToLower(text), "spaces": strings.ReplaceAll(text, "\t", "    "),
		"no last newline": strings.TrimSpace(text), "warnings": warning + text + warning,
	}
}

func TestSlurmsFilesGiveEachHostsLeaf(t *testing.T) {
	for _, text := range []string{slurmConf, scontrol, slurmYAML} {
		for form, saved := range asSaved(t, text, "# a comment\n") {
			f, err := readTexts(t, saved)
			testenv.Must(t, err)
			leaves := strings.Join([]string{f.LeafOf("node01"), f.LeafOf("root@node03.example"), f.LeafOf("node04"), f.LeafOf("node05")}, " ")
			testenv.Equal(t, form, strings.ToLower(leaves), "leaf1 leaf1 leaf2 ")
			testenv.Must(t, f.CheckHosts([]string{"node01", "node04"}))
			testenv.Contains(t, fmt.Sprint(f.CheckHosts([]string{"node01", "gpu1", "gpu2"})), "gpu[1-2]", "another cluster")
		}
	}
}

// The path is the one that ibtracert has shown from leaf1 to LID 14.
func TestTheToolsOutputGivesEachPath(t *testing.T) {
	const node01, node08, warning = 0x100001, 0x10000f, "ibwarn: [7] mad_rpc: _do_madrpc failed; dport (DR path slid 0; dlid 0; 0,1,9)\n"
	cables := asSaved(t, testFile(t, "ibnetdiscover.txt"), warning)
	for _, name := range []string{"dump_fts.txt", "opensm-lfts.dump"} {
		for form, routes := range asSaved(t, strings.Replace(testFile(t, name), "\n0x0005", "\n"+warning+"0x0005", 1), warning) {
			f, err := readTexts(t, routes, cables[form])
			testenv.Must(t, err)
			g := f.InfiniBand([]uint64{node01, node08, 0xbad})
			var hops []string
			for _, l := range g.Route(0, 1, 14) {
				hops = append(hops, fmt.Sprintf("%s[%d] %s[%d]", g.Switches[l.From].Name, l.FromPort, g.Switches[l.To].Name, l.ToPort))
			}
			testenv.Equal(t, form, strings.ToLower(strings.Join(hops, ", ")), "leaf1[8] spine2[1], spine2[3] leaf3[8]")
			testenv.Equal(t, "the leaf of an unknown port", g.Leaves[2], Unknown)
			testenv.Equal(t, "a route to a LID that has moved", len(g.Route(0, 1, 16)), 0)
		}
	}
}

func TestAFileThatIsCutShortIsRefused(t *testing.T) {
	cables, routes := testFile(t, "ibnetdiscover.txt"), testFile(t, "dump_fts.txt")
	for _, texts := range [][]string{{cables}, {routes, cables}} {
		lines := slices.Collect(strings.Lines(texts[0]))
		for kept := range len(lines) - 1 {
			var f Files
			err := f.read(strings.NewReader(strings.Join(lines[:kept], "")))
			if err == nil && len(texts) > 1 {
				testenv.Must(t, f.read(strings.NewReader(cables)))
				err = f.infiniBand.checkTables()
			}
			if err == nil && strings.TrimSpace(strings.Join(lines[kept:], "")) != "" {
				t.Fatalf("the first %d lines were taken, up to %q", kept, lines[kept-1])
			}
		}
	}
	for want, texts := range map[string][]string{
		"has no entry for it":         {slurmConf[:strings.LastIndex(slurmConf, "SwitchName")]},
		"ends in a backslash":         {strings.Split(slurmConf, "node03")[0]},
		"needs a name, and nodes":     {slurmYAML[:strings.LastIndex(slurmYAML, "nodes")]},
		"it has no switch":            {"node01\n"},
		"topology/block":              {"BlockName=b1 Nodes=node[01-04]\n"},
		"also give the output":        {routes},
		"describe different clusters": {cables, strings.ReplaceAll(routes, "guid 0x00000000002", "guid 0x00000000009")},
		"is not a list of names":      {"SwitchName=leaf1 Nodes=@/etc/hosts\n"},
	} {
		_, err := readTexts(t, texts...)
		testenv.Contains(t, fmt.Sprint(err), want)
	}
}

func FuzzRead(f *testing.F) {
	for _, text := range []string{slurmConf, scontrol, slurmYAML, testFile(f, "ibnetdiscover.txt") + testFile(f, "opensm-lfts.dump")} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var files Files
		if files.read(bytes.NewReader(text)) != nil || files.infiniBand.checkTables() != nil {
			return
		}
		g := files.InfiniBand([]uint64{0x100001, 0x10000f})
		if !g.AreApart(0, 1) {
			return
		}
		path := g.Route(0, 1, 14)
		if path != nil && (path[0].From != g.Leaves[0] || path[len(path)-1].To != g.Leaves[1]) {
			t.Errorf("the route %v does not join the leaves %v", path, g.Leaves)
		}
		g.Crossings(0, 1, path)
	})
}
