package scripts

import (
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// statusLacks is how a script says that the machine lacks what it has just printed.
const statusLacks = 77

// build returns a folder that holds krpingd, with the race detector if this test has it.
func build(t *testing.T) string {
	// go test does not know that the result depends on the program's source, unless it is read here.
	testenv.Must(t, filepath.WalkDir("..", func(path string, entry os.DirEntry, err error) error {
		if err == nil && entry.Name() == ".git" {
			return filepath.SkipDir
		}
		if err == nil && !entry.IsDir() {
			_, err = os.Stat(path)
		}
		return err
	}))
	dir := t.TempDir()
	args := []string{"build", "-o", dir}
	if testenv.Race() {
		args = append(args, "-race")
	}
	output, err := exec.CommandContext(t.Context(), "go", append(args, "../cmd/krpingd")...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return dir
}

// run runs a command with path in front of PATH, and returns what it printed.
func run(t *testing.T, path string, env []string, command ...string) string {
	script := exec.CommandContext(testenv.Context(t), command[0], command[1:]...)
	script.Env = append(append(os.Environ(), env...), "PATH="+path+":"+os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0")
	script.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	script.Cancel = func() error { return syscall.Kill(-script.Process.Pid, syscall.SIGTERM) }
	script.WaitDelay = 10 * time.Second
	output, err := script.CombinedOutput()
	if script.ProcessState != nil && script.ProcessState.ExitCode() == statusLacks {
		testenv.Lacks(t, strings.TrimSpace(string(output)))
	}
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return string(output)
}

func TestShellScripts(t *testing.T) {
	testenv.NeedFUSE(t)
	if signal.Ignored(os.Interrupt) { // or else the scripts would inherit that, and could not test Ctrl-C
		signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	}
	bin := build(t)
	scripts, err := filepath.Glob("tests/*.sh")
	testenv.Must(t, err)

	for _, shell := range [][]string{{"bash"}, {"dash"}, {"busybox", "sh"}} {
		t.Run(shell[0], func(t *testing.T) {
			program, path := testenv.NeedProgram(t, shell[0]), bin
			if shell[0] == "busybox" { // with its own cat, tail, grep and the rest
				applets := t.TempDir()
				run(t, bin, nil, program, "--install", "-s", applets)
				path += ":" + applets
			}
			for _, script := range scripts {
				if name := strings.TrimSuffix(filepath.Base(script), ".sh"); name != "lib" {
					t.Run(name, func(t *testing.T) {
						t.Parallel()
						run(t, path, []string{"TEST_SH=" + strings.Join(shell, " ")}, append(slices.Clone(shell), script)...)
					})
				}
			}
		})
	}
}

func TestDemo(t *testing.T) {
	testenv.NeedFUSE(t)
	testenv.Contains(t, run(t, build(t), nil, "./demo"),
		"\n1-iwarp0 ", "\n2-iwarp0 ", "ping data: rdma-ping-", " passed: ", " passed: ", "Both ends passed")
}
