package modtools

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	moduleName = "rdma_krping"
	moduleFile = ".exec/module"
)

var errNoName = errors.New("ERROR: missing module name")

// isKrping takes a module's name or its file, by any of the names that it has had.
func isKrping(module string) bool {
	name, _, _ := strings.Cut(filepath.Base(module), ".ko")
	return slices.Contains([]string{moduleName, "ib_krping", "krping"}, strings.ReplaceAll(name, "-", "_"))
}

func (t *tool) modprobe() error {
	remove := t.flags.BoolP("remove", "r", false, "unload the modules")
	all := t.flags.BoolP("all", "a", false, "load every module named")
	dryRun := t.flags.BoolP("dry-run", "n", false, "do nothing")
	quiet := t.flags.BoolP("quiet", "q", false, "say nothing of other modules")
	t.ignore(map[string]string{"verbose": "v", "force": "f", "ignore-install": "i", "use-blacklist": "b", "syslog": "s", "first-time": ""})
	if err := t.flags.Parse(t.args); err != nil {
		return err
	}
	modules, parameters := t.flags.Args(), []string(nil)
	switch {
	case len(modules) == 0:
		return errNoName
	case *dryRun:
		return nil
	case *remove:
		return t.each(modules, *quiet, func() error { return t.write(moduleFile, "unload") })
	case !*all:
		modules, parameters = modules[:1], modules[1:]
	}
	return t.each(modules, *quiet, func() error { return t.load(parameters) })
}

func (t *tool) insmod() error {
	t.ignore(map[string]string{"verbose": "v", "force": "f", "syslog": "s"})
	if err := t.flags.Parse(t.args); err != nil {
		return err
	}
	if t.flags.NArg() == 0 {
		return errNoName
	}
	return t.each(t.flags.Args()[:1], false, func() error { return t.load(t.flags.Args()[1:]) })
}

func (t *tool) rmmod() error {
	t.ignore(map[string]string{"verbose": "v", "force": "f", "syslog": "s"})
	if err := t.flags.Parse(t.args); err != nil {
		return err
	}
	if t.flags.NArg() == 0 {
		return errNoName
	}
	return t.each(t.flags.Args(), false, func() error {
		if users, err := t.read(moduleFile); err == nil && len(users) == 0 {
			return fmt.Errorf("ERROR: Module %s is not currently loaded", moduleName)
		}
		return t.write(moduleFile, "unload")
	})
}

// each acts for krping. It lets other modules succeed, because scripts load the RDMA stack first.
func (t *tool) each(modules []string, quiet bool, act func() error) error {
	for _, module := range modules {
		if !isKrping(module) {
			if !quiet {
				t.printError(module + " is left as it is: krpingd exec does not touch the kernel")
			}
		} else if err := act(); errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("ERROR: Module %s is in use", moduleName)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (t *tool) load(parameters []string) error {
	for parameter := range strings.FieldsSeq(strings.Join(parameters, " ")) {
		name, value, _ := strings.Cut(parameter, "=")
		if name != "debug" {
			t.printError(fmt.Sprintf("unknown parameter '%s' ignored", name))
			continue
		}
		level, err := strconv.ParseInt(value, 0, 32)
		if err != nil {
			return fmt.Errorf("ERROR: could not insert '%s': debug takes a number, not %q", moduleName, value)
		}
		if err := t.write("debug", map[bool]string{false: "0", true: "1"}[level != 0]); err != nil {
			return err
		}
	}
	return t.write(moduleFile, "load")
}

func (t *tool) lsmod() error {
	users, err := t.read(moduleFile)
	if err != nil {
		return err
	}
	text := "Module                  Size  Used by\n"
	if len(users) > 0 {
		text += fmt.Sprintf("%-19s %8d  %s", moduleName, 0, users)
	}
	_, err = fmt.Fprint(t.out, text)
	return err
}
