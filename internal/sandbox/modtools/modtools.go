// Package modtools is the modprobe, insmod, rmmod, lsmod and dmesg of `krpingd exec`. They act on
// a daemon's tree, and never on the kernel.
package modtools

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/pflag"
)

type program struct {
	run func(*tool) error
	// dir is where scripts expect it, both under / and under /usr.
	dir string
}

func programs() map[string]program {
	return map[string]program{
		"modprobe": {(*tool).modprobe, "/sbin"},
		"insmod":   {(*tool).insmod, "/sbin"},
		"rmmod":    {(*tool).rmmod, "/sbin"},
		"lsmod":    {(*tool).lsmod, "/sbin"},
		"dmesg":    {(*tool).dmesg, "/bin"},
	}
}

// Names returns the programs that [Run] can act as.
func Names() []string { return slices.Sorted(maps.Keys(programs())) }

// Dirs returns the directories in which scripts expect the named program.
func Dirs(name string) []string {
	dir := programs()[name].dir
	return []string{dir, "/usr" + dir}
}

// A tool is one run of a program.
type tool struct {
	name     string
	tree     string
	flags    *pflag.FlagSet
	args     []string
	out, log io.Writer
}

// Run acts as the named program, and returns its exit status.
func Run(name string, args []string, tree string, stdout, stderr io.Writer) int {
	t := &tool{name: name, tree: tree, flags: pflag.NewFlagSet(name, pflag.ContinueOnError), args: args, out: stdout, log: stderr}
	t.flags.SetOutput(stderr)
	err := CheckTree(tree)
	if err == nil {
		err = programs()[name].run(t)
	}
	if err == nil || errors.Is(err, pflag.ErrHelp) {
		return 0
	}
	t.printError(err.Error())
	return 1
}

// CheckTree returns an error unless a live daemon serves dir.
func CheckTree(dir string) error {
	_, err := os.Stat(filepath.Join(dir, ".exec", "module"))
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("no krpingd of this user serves %s: %w", dir, failure.Err)
	}
	return err
}

func (t *tool) printError(text string) { _, _ = fmt.Fprintf(t.log, "%s: %s\n", t.name, text) }

// ignore accepts flags that make no difference here. Each is a long name and its letter.
func (t *tool) ignore(flags map[string]string) {
	for long, letter := range flags {
		t.flags.BoolP(long, letter, false, "has no effect under krpingd exec")
	}
}

func (t *tool) read(file string) ([]byte, error) { return os.ReadFile(filepath.Join(t.tree, file)) }

func (t *tool) write(file, word string) error {
	return os.WriteFile(filepath.Join(t.tree, file), []byte(word+"\n"), 0)
}
