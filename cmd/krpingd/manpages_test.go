package main

import (
	"cmp"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra/doc"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var manDir = flag.String("man", "", "keep the man pages in this folder")

// The packages get their man pages from here, which keeps the generator out of the program.
func TestManPages(t *testing.T) {
	root, dir := newRoot(), cmp.Or(*manDir, t.TempDir())
	root.DisableAutoGenTag = true
	for _, command := range append(root.Commands(), root) {
		// The first paragraph is prose, and the rest is laid out by hand.
		if prose, table, found := strings.Cut(command.Long, "\n\n"); found {
			command.Long = prose + "\n\n```\n" + table + "\n```"
		}
	}
	testenv.Must(t, doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "krpingd " + version, Manual: "krpingd"}, dir))
	for page, has := range map[string]string{"": "--metrics-addr", "-run": "mem_mode=MODE", "-kdapltest": "-T T", "-dtest": "--fault", "-exec": "modprobe"} {
		text, err := os.ReadFile(filepath.Join(dir, "krpingd"+page+".1"))
		testenv.Must(t, err)
		testenv.Contains(t, string(text), has)
	}
}
