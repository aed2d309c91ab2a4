package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool"
)

// A startCommand is one line of the --start file.
type startCommand struct {
	tool.Command
	origin string
}

// ReadStartFile returns no lines for no path.
func ReadStartFile(path string) ([]string, error) {
	if path == "" {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot use --start: %w", err)
	}
	defer func() { _ = file.Close() }()
	lines, err := osutil.ReadLines(file)
	if err != nil {
		return nil, fmt.Errorf("cannot use --start %s: %w", path, err)
	}
	return lines, nil
}

// checkStartLines checks every line, so that a mistake starts nothing.
func checkStartLines(path string, lines []string, host tool.Host) (commands []startCommand, err error) {
	var problems []string
	for i, line := range lines {
		line, _, _ = strings.Cut(strings.ReplaceAll(line, "\u00a0", " "), "#")
		words := strings.Fields(line)
		if len(words) == 0 {
			continue
		}
		program, named := tool.Named(words[0])
		if named {
			line = strings.TrimSpace(line)[len(words[0]):]
		} else {
			program, _ = tool.Named(tool.KrpingName)
		}
		c := startCommand{Command: host.Parse(program, strings.TrimSpace(line), session.Self()), origin: fmt.Sprintf("%s:%d", path, i+1)}
		if c.Err != nil {
			problems = append(problems, fmt.Sprintf("%s: %v", c.origin, c.Err))
		}
		commands = append(commands, c)
	}
	if problems != nil {
		return nil, errors.New(strings.Join(problems[:min(len(problems), 10)], "; "))
	}
	return commands, nil
}

// startAll waits for each server to listen. It waits for no client, whose peer may be starting too.
func startAll(ctx context.Context, commands []startCommand) error {
	for _, c := range commands {
		if s := c.Start(); c.IsServer {
			if err := s.Wait(ctx, true); err != nil {
				return fmt.Errorf("%s: %w", c.origin, err)
			}
		}
	}
	return nil
}
