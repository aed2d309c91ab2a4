package launch

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync"
)

// A tail keeps the last of what a launcher has said.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(text []byte) (int, error) {
	const kept = 16 << 10
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, text...)
	if len(t.text) > 2*kept {
		t.text = bytes.Clone(t.text[len(t.text)-kept:])
	}
	return len(text), nil
}

// mentions reports whether the launcher has said any of the phrases.
func (t *tail) mentions(phrases ...string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(phrases, func(phrase string) bool { return bytes.Contains(t.text, []byte(phrase)) })
}

// about returns srun's line about a host that it could not reach, or else the last line.
// It skips the lines with which salloc ends every job.
func (t *tail) about(host string) (last string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for text := range strings.Lines(string(t.text)) {
		text = fmt.Sprintf("%.300s", strings.TrimSpace(text))
		if strings.Contains(text, "on node "+host+":") {
			return text
		}
		if text != "" && !strings.HasPrefix(text, "salloc: Relinquishing") && !strings.HasSuffix(text, "has been revoked.") {
			last = text
		}
	}
	return last
}

// linesWith returns the lines that start with the prefix.
func (t *tail) linesWith(prefix string) []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(strings.Split(string(t.text), "\n"), func(line string) bool { return !strings.HasPrefix(line, prefix) })
}
