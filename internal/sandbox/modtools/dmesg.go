package modtools

import (
	"bufio"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	dmesgFile   = ".exec/dmesg"
	followEvery = 200 * time.Millisecond
)

func (t *tool) dmesg() error {
	readClear := t.flags.BoolP("read-clear", "c", false, "print the log, and then clear it")
	clearOnly := t.flags.BoolP("clear", "C", false, "clear the log")
	noTime := t.flags.BoolP("notime", "t", false, "print no times")
	wallTime := t.flags.BoolP("ctime", "T", false, "print times of day")
	follow := t.flags.BoolP("follow", "w", false, "wait for new lines")
	decode := t.flags.BoolP("decode", "x", false, "print the facility and the level")
	raw := t.flags.BoolP("raw", "r", false, "print the level as a number")
	levels := t.flags.StringSliceP("level", "l", nil, "print only these levels")
	facilities := t.flags.StringSliceP("facility", "f", []string{"kern"}, "print only these facilities; every line's is kern")
	consoleLevel := t.flags.StringP("console-level", "n", "", "does nothing: there is no console")
	consoleOff := t.flags.BoolP("console-off", "D", false, "does nothing")
	consoleOn := t.flags.BoolP("console-on", "E", false, "does nothing")
	t.flags.StringP("buffer-size", "s", "", "has no effect under krpingd exec")
	t.flags.StringP("color", "L", "", "has no effect under krpingd exec")
	t.flags.Lookup("color").NoOptDefVal = "auto"
	t.ignore(map[string]string{"kernel": "k", "nopager": "P"})
	if err := t.flags.Parse(t.args); err != nil || *consoleLevel != "" || *consoleOff || *consoleOn {
		return err
	}

	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &uptime) // every Linux has it
	boot := time.Now().Add(-time.Duration(uptime.Nano()))
	wanted, err := parseLevels(*levels)
	if err != nil {
		return err
	}
	format := func(at time.Time, level int, text string) string {
		switch {
		case *clearOnly || !wanted[level] || !slices.Contains(*facilities, "kern"):
			return ""
		case *noTime:
		case *wallTime:
			text = "[" + at.Format(time.ANSIC) + "] " + text
		default:
			text = fmt.Sprintf("[%12.6f] %s", at.Sub(boot).Seconds(), text)
		}
		switch {
		case *raw:
			return fmt.Sprintf("<%d>%s", level, text)
		case *decode:
			return fmt.Sprintf("kern  :%-6s: %s", levelNames()[level], text)
		}
		return text
	}

	next, err := t.printFrom(0, format)
	if err == nil && (*readClear || *clearOnly) {
		err = t.write(dmesgFile, strconv.FormatInt(next, 10)) // which spares what came after the read
	}
	for *follow && err == nil {
		time.Sleep(followEvery)
		next, err = t.printFrom(next, format)
	}
	return err
}

// levelNames are the kernel's, by number.
func levelNames() []string {
	return []string{"emerg", "alert", "crit", "err", "warn", "notice", "info", "debug"}
}

// parseLevels takes names or numbers. "err+" adds the levels that are worse.
func parseLevels(list []string) (wanted [8]bool, err error) {
	if len(list) == 0 {
		list = []string{"debug+"}
	}
	for _, item := range list {
		name, andWorse := strings.CutSuffix(item, "+")
		level := slices.Index(levelNames(), name)
		if number, err := strconv.ParseUint(name, 10, 3); err == nil {
			level = int(number)
		}
		if level < 0 {
			return wanted, fmt.Errorf("unknown level '%s'", item)
		}
		for i := range level + 1 {
			wanted[i] = wanted[i] || i == level || andWorse
		}
	}
	return wanted, nil
}

// printFrom prints the lines from number next on, and returns the number that follows them.
func (t *tool) printFrom(next int64, format func(time.Time, int, string) string) (int64, error) {
	records, err := t.read(dmesgFile)
	if err != nil {
		return next, err
	}
	out := bufio.NewWriter(t.out)
	for record := range strings.Lines(string(records)) {
		numberText, rest, _ := strings.Cut(record, " ")
		timeText, rest, _ := strings.Cut(rest, " ")
		levelText, text, _ := strings.Cut(rest, " ")
		level := slices.IndexFunc(levelNames(), func(name string) bool { return strings.HasPrefix(levelText, name) })
		number, _ := strconv.ParseInt(numberText, 10, 64)
		micros, _ := strconv.ParseInt(timeText, 10, 64)
		if number >= next {
			_, _ = out.WriteString(format(time.UnixMicro(micros), max(level, 0), text)) // Flush has the error
			next = number + 1
		}
	}
	return next, out.Flush()
}
