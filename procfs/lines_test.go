package procfs

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
)

func numberedLines(count int) (lines []string) {
	for i := range count {
		lines = append(lines, fmt.Sprintf("command number %d, which has some length.", i))
	}
	return lines
}

func TestABlankWriteAfterACommandIsNothing(t *testing.T) {
	f := mountFixture(t)
	file := f.open(t, os.O_WRONLY)
	for _, piece := range []string{"\ufeffa", "\n", " \r\n", "b\rc"} {
		_, err := file.WriteString(piece)
		testenv.Must(t, err)
	}
	testenv.Must(t, f.write("\xff\xfed\x00\r\x00\n\x00")) // UTF-16
	testenv.Equal(t, "the commands", f.history(), "a|b|c|d")
}

func TestALongWriteOfShortLinesRunsThemAll(t *testing.T) {
	lines := numberedLines(1000)
	text := []byte(strings.Join(lines, "\n") + "\n")
	for _, size := range []int{len(text), 512, 4096, 8192, 32768} {
		f := mountFixture(t)
		file := f.open(t, os.O_WRONLY)
		for piece := range slices.Chunk(text, size) {
			n, err := unix.Write(int(file.Fd()), piece)
			testenv.Must(t, err)
			testenv.Equal(t, "the count", n, len(piece))
		}
		testenv.Equal(t, "the commands", f.history(), strings.Join(lines, "|"))
	}
}

func TestAFailureEndsALongWrite(t *testing.T) {
	f := mountFixture(t)
	lines := numberedLines(1000)
	lines[300] = "fail"
	testenv.Fails(t, f.write(strings.Join(lines, "\n")+"\n"), unix.EBADMSG)
	testenv.Equal(t, "the commands", f.history(), strings.Join(lines[:301], "|"))
}

func TestALineThatMayBeCutIsReported(t *testing.T) {
	f := mountFixture(t)
	testenv.Fails(t, f.write("a"+strings.Repeat("\n", 5000)+"half"), unix.E2BIG)
	testenv.Equal(t, "the commands", f.history(), "a|cut: half")

	testenv.Must(t, f.write("b"+strings.Repeat("\n", MaxCommand-6)+"other"))
	testenv.Eventually(t, "the report at the close", func() bool { return f.history() == "a|cut: half|b|cut: other" })
}

// However long writes cut a file, and although the writer goes on after an error, only whole lines run.
func TestNoPartOfALineEverRuns(t *testing.T) {
	lines := numberedLines(1000)
	rapid.Check(t, func(t *rapid.T) {
		var s splitter
		next, refused := 0, false
		for text := []byte(strings.Join(lines, "\n") + "\n"); len(text) > 0; {
			size := rapid.OneOf(rapid.IntRange(MaxCommand, 20000), rapid.SampledFrom([]int{4096, 8192, maxTransfer})).Draw(t, "size")
			call := text[:min(size, len(text))]
			text = text[len(call):]
			for request := range slices.Chunk(call, maxTransfer) {
				script := s.split(request)
				for _, line := range script.lines {
					at := slices.Index(lines[next:], line)
					if at < 0 || at > 0 && !refused {
						t.Fatalf("%q ran in the place of line %d", line, next)
					}
					next += at + 1
				}
				var code unix.Errno
				if script.cut != "" || script.continues {
					code, refused = unix.E2BIG, true
				}
				s.settle(script, code)
				if code != 0 { // the kernel sends no more of this call
					break
				}
			}
		}
		if next != len(lines) && !refused {
			t.Fatalf("%d lines ran, and no write failed", next)
		}
	})
}
