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
	"github.com/krpingd/krpingd/internal/tool"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// The packages get their man pages and their links from these tests, which keeps the generators out of
// the program.
var packageRoot = flag.String("root", "", "keep the man pages and the links in this folder, which stands for /usr")

func dirInPackage(t *testing.T, root, path string) string {
	dir := filepath.Join(root, path)
	testenv.Must(t, os.MkdirAll(dir, 0o755))
	return dir
}

func TestPackageLinks(t *testing.T) {
	root := cmp.Or(*packageRoot, t.TempDir())
	link := func(dir, name, target string) {
		testenv.Must(t, os.Symlink(target, filepath.Join(dirInPackage(t, root, dir), name)))
	}
	commandOf := func(name string) string {
		linked, _ := tool.Linked(name)
		return linked.Command
	}
	for _, p := range tool.Programs() {
		for _, name := range p.Links {
			link("lib/krpingd/bin", name, "../../../bin/krpingd")
			testenv.Equal(t, "the command of "+name, commandOf(name), p.Command)
		}
		if p.OwnLink != "" {
			link("bin", p.OwnLink, "krpingd")
			link("share/man/man1", p.OwnLink+".1.gz", "krpingd-"+p.Command+".1.gz")
			testenv.Equal(t, "the command of "+p.OwnLink, commandOf(p.OwnLink), p.Command)
		}
	}
}

func TestPackageManPages(t *testing.T) {
	root, dir := newRoot(), dirInPackage(t, cmp.Or(*packageRoot, t.TempDir()), "share/man/man1")
	root.DisableAutoGenTag = true
	for _, command := range append(root.Commands(), root) {
		// The first paragraph is prose, and the rest is laid out by hand.
		if prose, table, found := strings.Cut(command.Long, "\n\n"); found {
			command.Long = prose + "\n\n```\n" + table + "\n```"
		}
	}
	testenv.Must(t, doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "krpingd " + version, Manual: "krpingd"}, dir))
	for page, has := range map[string]string{"": "--metrics-addr", "-run": "mem_mode=MODE", "-kdapltest": "-T T", "-dtest": "--fault", "-rping": "-C COUNT", "-exec": "modprobe"} {
		text, err := os.ReadFile(filepath.Join(dir, "krpingd"+page+".1"))
		testenv.Must(t, err)
		testenv.Contains(t, string(text), has)
	}
}
