package krping

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

var update = flag.Bool("update", false, "rewrite the table in docs/reference/options.md")

func TestReferenceListsTheOptions(t *testing.T) {
	const path, mark = "../docs/reference/options.md", "-update -->\n"
	page, err := os.ReadFile(path)
	testenv.Must(t, err)
	prose, got, _ := strings.Cut(string(page), mark)

	var want strings.Builder
	want.WriteString("| Option | Meaning |\n| --- | --- |\n")
	for _, option := range Options() {
		fmt.Fprintf(&want, "| `%s` | %s |\n", strings.ReplaceAll(option.Usage, ", ", "`, `"), option.Help)
	}
	if *update {
		testenv.Must(t, os.WriteFile(path, []byte(prose+mark+want.String()), 0o644))
	} else if got != want.String() {
		t.Fatalf("%s is out of date: run this test with -update", path)
	}
}
