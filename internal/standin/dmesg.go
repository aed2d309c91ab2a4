package standin

import (
	"bufio"
	"fmt"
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
	format := func(at time.Time, text string) string {
		switch {
		case *clearOnly:
			return ""
		case *noTime:
			return text
		case *wallTime:
			return "[" + at.Format(time.ANSIC) + "] " + text
		}
		return fmt.Sprintf("[%12.6f] %s", at.Sub(boot).Seconds(), text)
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

// printFrom prints the lines from number next on, and returns the number that follows them.
func (t *tool) printFrom(next int64, format func(time.Time, string) string) (int64, error) {
	records, err := t.read(dmesgFile)
	if err != nil {
		return next, err
	}
	out := bufio.NewWriter(t.out)
	for record := range strings.Lines(string(records)) {
		numberText, rest, _ := strings.Cut(record, " ")
		timeText, text, _ := strings.Cut(rest, " ")
		number, _ := strconv.ParseInt(numberText, 10, 64)
		micros, _ := strconv.ParseInt(timeText, 10, 64)
		if number >= next {
			_, _ = out.WriteString(format(time.UnixMicro(micros), text)) // Flush has the error
			next = number + 1
		}
	}
	return next, out.Flush()
}
