package procfs

import (
	"bytes"
	"strings"
	"syscall"

	"github.com/krpingd/krpingd/internal/base/osutil"
)

// smallestBlock is the size of dd's writes.
const smallestBlock = 512

// A splitter cuts the writes of one handle into lines.
//
// A short write ends its last line, newline or not, as printf's users expect. A long one may have
// been cut anywhere. If the cut is where the kernel or a buffer makes them, more must follow, and the
// line is carried over. Otherwise nothing tells whether the line is whole, so it is refused.
type splitter struct {
	// begun says that a line has come, after which a blank write is nothing.
	begun bool
	// earlier counts the bytes of the system call under way that came in earlier requests.
	earlier int
	// carried is the start of a line whose rest is due.
	carried string
	// skipping says that the next write continues a line of a write that failed.
	skipping bool
}

// A script is what one write asks for: lines to run, and then perhaps one to refuse.
type script struct {
	lines []string
	// A refused line is too long, or else cut.
	tooLong, cut string
	// continues says that the write only goes on with one that failed.
	continues bool
	// open says that the system call may end in mid-line.
	open bool
}

func (s *splitter) split(data []byte) (out script) {
	call, full := s.earlier+len(data), len(data) == maxTransfer
	lines, _ := osutil.ReadLines(bytes.NewReader(data)) // it fails only far above maxTransfer
	last := len(lines) - 1
	isBlock := call%smallestBlock == 0 && (last > 0 || s.carried != "")
	long := call >= MaxCommand || isBlock
	out.open = full || lines[last] != "" && (long || s.skipping)
	out.continues, lines[0] = s.skipping, s.carried+lines[0]
	s.earlier, s.carried = 0, ""
	if full {
		s.earlier = call
	}
	if out.continues {
		return out
	}

	for i, line := range lines {
		trimmed := strings.TrimSpace(line)
		switch {
		case len(line) >= MaxCommand:
			out.tooLong = line[:MaxCommand]
			return out
		case i == last && long && (full || isBlock || call%MaxCommand == 0):
			s.carried = line
		case trimmed == "":
		case i == last && long:
			out.cut = trimmed
		default:
			out.lines = append(out.lines, trimmed)
		}
	}
	// A first write of nothing but white space is one empty command, which the file may want to refuse.
	if !s.begun && len(out.lines) == 0 && out.cut == "" && s.carried == "" {
		out.lines = []string{""}
	}
	s.begun = true
	return out
}

// settle follows the running of a script.
func (s *splitter) settle(ran script, code syscall.Errno) {
	s.skipping = code != 0 && ran.open
	if code != 0 {
		s.earlier, s.carried = 0, ""
	}
}

// isMidWrite reports whether the next write is bound up with the last.
func (s *splitter) isMidWrite() bool { return s.earlier > 0 || s.carried != "" || s.skipping }
