package scripts

// These tests keep the manual true. Each console block is run, and its output is compared with the sample, apart from the numbers.
// In a sample, … stands for any text, and a line that has only … stands for any number of lines.
// HTML comments just before a block say how to run it:
//
//	<!-- setup: COMMANDS -->   Bash commands that run first, with the helpers of the shell tests.
//	<!-- lab: COMMAND -->      The lab that the block needs. Without one, the block runs on loopback in private namespaces.
//	<!-- not run: REASON -->   The block cannot be run here.

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

var labs = flag.Bool("labs", false, "run the manual's samples that need a lab, with the krpingd on the PATH")

// manual returns the text of each page by its path.
func manual(t *testing.T) map[string]string {
	paths, err := filepath.Glob("../docs/*/*.md")
	testenv.Must(t, err)
	pages := make(map[string]string)
	for _, path := range append(paths, "../README.md", "../CHANGELOG.md") {
		text, err := os.ReadFile(path)
		testenv.Must(t, err)
		pages[path] = string(text)
	}
	return pages
}

func TestManualLinks(t *testing.T) {
	pages := manual(t)
	link, heading, punctuation := regexp.MustCompile(`\]\(([^#) ]*)#?([^) ]*)\)`), regexp.MustCompile(`(?m)^#+ (.*)`), regexp.MustCompile(`[^\w -]`)
	for path, text := range pages {
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			target, anchor := filepath.Join(filepath.Dir(path), cmp.Or(match[1], filepath.Base(path))), match[2]
			hasAnchor := slices.ContainsFunc(heading.FindAllStringSubmatch(pages[target], -1), func(title []string) bool {
				return strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-") == anchor
			})
			if _, err := os.Stat(target); err != nil || anchor != "" && !hasAnchor {
				t.Errorf("%s has the broken link %s", path, match[0])
			}
		}
	}
}

// A sample is one console block.
type sample struct {
	comments map[string]string
	// commands are ready for bash, and outputs has the lines that follow each command.
	commands []string
	outputs  [][]string
}

var (
	sampleBlock   = regexp.MustCompile("(?ms)((?:^<!-- [^\n]* -->\n)*)^```console\n(.*?)^```$")
	sampleComment = regexp.MustCompile(`<!-- (setup|lab|not run): (.*) -->`)
	samplePrompt  = regexp.MustCompile(`^(node\d+)?\$ (.*)`)
)

func parseSample(comments, block string) sample {
	s := sample{comments: make(map[string]string)}
	for _, match := range sampleComment.FindAllStringSubmatch(comments, -1) {
		s.comments[match[1]] = match[2]
	}
	for line := range strings.Lines(block) {
		switch prompt := samplePrompt.FindStringSubmatch(line); {
		case prompt != nil && prompt[1] != "":
			s.commands = append(s.commands, fmt.Sprintf("on %s '%s'", prompt[1], strings.ReplaceAll(prompt[2], "'", `'\''`)))
			s.outputs = append(s.outputs, nil)
		case prompt != nil:
			s.commands, s.outputs = append(s.commands, prompt[2]), append(s.outputs, nil)
		case s.outputs != nil:
			s.outputs[len(s.outputs)-1] = append(s.outputs[len(s.outputs)-1], line)
		}
	}
	return s
}

const sampleMark = "== the next command ==\n"

func (s sample) script() string {
	const start = `. scripts/cluster/lib.sh; [[ ${CLUSTER_DIR:-} ]] || . scripts/tests/lib.sh; unset KRPINGD_DEVICE; cd "$tmp"`
	setup := fmt.Sprintf("%s\n{ %s\n} >setup.log\nset +e +o pipefail", start, cmp.Or(s.comments["setup"], ":"))
	return strings.Join(slices.Concat([]string{setup}, s.commands, []string{""}), "\nprintf '"+sampleMark+"'\n")
}

// shapeOf replaces each number with #, and drops blank lines. If keepsDecimals is set, the shape has the number of decimals too.
func shapeOf(lines []string, keepsDecimals bool) (shape string) {
	number := regexp.MustCompile(`0x[0-9a-f]+|\d+(\.\d+)*`)
	for _, line := range lines {
		line = strings.Join(strings.Fields(line), " ")
		if line != "" {
			shape += number.ReplaceAllStringFunc(line, func(digits string) string {
				if _, decimals, _ := strings.Cut(digits, "."); keepsDecimals && !strings.Contains(decimals, ".") {
					return "#" + strings.Repeat("d", len(decimals))
				}
				return "#"
			}) + "\n"
		}
	}
	return shape
}

func (s sample) check(t *testing.T, bin string) {
	testenv.Equal(t, "the block has a command", s.commands != nil, true)
	script := filepath.Join(t.TempDir(), "sample")
	testenv.Must(t, os.WriteFile(script, []byte(s.script()), 0o600))
	const private = `unshare -rnm --pid --fork --kill-child --mount-proc sh -ec 'ip link set lo up; mount -t tmpfs mnt /mnt; exec "$@"' -`
	got := strings.Split(run(t, bin, nil, "bash", "-c", `cd .. && `+cmp.Or(s.comments["lab"], private)+` bash "$0"`, script), sampleMark)
	testenv.Equal(t, "the commands that ran", len(got)-2, len(s.commands))
	for i, command := range s.commands {
		// The figures of a lab have three significant digits, so their decimals vary.
		want := regexp.QuoteMeta(shapeOf(s.outputs[i], !*labs))
		want = strings.ReplaceAll(regexp.MustCompile(`(?m)^…\n`).ReplaceAllString(want, `(.*\n)*`), "…", ".*")
		if !regexp.MustCompile(`^` + want + `$`).MatchString(shapeOf(strings.Split(got[i+1], "\n"), !*labs)) {
			t.Errorf("%s printed:\n%s\nThe manual has:\n%s", command, got[i+1], strings.Join(s.outputs[i], ""))
		}
	}
}

func TestManualSamples(t *testing.T) {
	testenv.NeedFUSE(t)
	for _, program := range []string{"bash", "unshare", "ip", "jq"} {
		testenv.NeedProgram(t, program)
	}
	if exec.CommandContext(t.Context(), "unshare", "-rnm", "true").Run() != nil {
		testenv.Lacks(t, "user namespaces")
	}
	bin := t.TempDir()
	if !*labs {
		bin = build(t)
		testenv.Must(t, os.Symlink("krpingd", filepath.Join(bin, "ib_write_bw")))
	}
	for path, text := range manual(t) {
		for i, block := range sampleBlock.FindAllStringSubmatch(text, -1) {
			if s := parseSample(block[1], block[2]); s.comments["not run"] == "" && (s.comments["lab"] != "") == *labs {
				t.Run(fmt.Sprint(filepath.Base(path), " ", i+1), func(t *testing.T) {
					t.Parallel()
					s.check(t, bin)
				})
			}
		}
	}
}
