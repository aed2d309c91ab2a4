package scripts

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

// TestMemory runs the scripts that measure or limit memory. They do not depend on the shell, so each runs only once.
func TestMemory(t *testing.T) {
	if testenv.Race() {
		t.Skip("the race detector multiplies the program's memory, and cannot start under ulimit -v")
	}
	testenv.NeedFUSE(t)
	bash, bin := testenv.NeedProgram(t, "bash"), build(t)
	scripts, err := filepath.Glob("tests/memory/*.sh")
	testenv.Must(t, err)
	for _, script := range scripts {
		t.Run(strings.TrimSuffix(filepath.Base(script), ".sh"), func(t *testing.T) { t.Log(run(t, bin, nil, bash, script)) })
	}
}
