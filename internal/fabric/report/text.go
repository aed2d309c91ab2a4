package report

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/finding"
)

// A Terminal is where a summary is shown.
type Terminal struct {
	Columns   int
	HasColour bool
	// IsQuiet leaves out everything but the findings.
	IsQuiet bool
}

const (
	maxFindingsShown = 20
	// maxMatrixRows is for all rails together.
	maxMatrixRows = 72
)

type colour string

const red, yellow, green, grey colour = "1;31", "1;33", "32", "2"

func (t Terminal) paint(c colour, text string) string {
	if !t.HasColour {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

// WriteText writes the summary: the findings, each rail with its matrix if that fits, and the verdict.
func (r *Report) WriteText(to io.Writer, t Terminal) error {
	var text strings.Builder
	for _, f := range r.Findings[:min(len(r.Findings), maxFindingsShown)] {
		c := map[finding.Severity]colour{finding.Error: red, finding.Gap: yellow, finding.Warning: yellow}[f.Severity]
		text.WriteString(f.Format(func(label string) string { return t.paint(c, label) }) + "\n")
	}
	if more := len(r.Findings) - maxFindingsShown; more > 0 {
		fmt.Fprintf(&text, "%d more findings are in the reports of --json, --html and --junit.\n\n", more)
	}
	if !t.IsQuiet {
		r.writeMended(&text, t)
		for _, rail := range r.rails() {
			r.writeRail(&text, t, rail)
		}
		for _, check := range slices.Concat(r.Checks, r.Covered()) {
			text.WriteString(check + "\n")
		}
		c := map[finding.Verdict]colour{finding.Failed: red, finding.Incomplete: yellow, finding.Warned: yellow, finding.Passed: green}[r.Verdict]
		fmt.Fprintf(&text, "%s: %s (%s s)\n", t.paint(c, string(r.Verdict)), r.Headline(), figure(r.Seconds))
	}
	_, err := io.WriteString(to, text.String())
	return err
}

func (r *Report) writeMended(text *strings.Builder, t Terminal) {
	for _, f := range r.Mended[:min(len(r.Mended), maxFindingsShown)] {
		fmt.Fprintf(text, "%s %s\n", t.paint(green, "mended "+escape.Line(string(f.Cause))+":"), escape.Line(Subject(f)))
	}
	if more := len(r.Mended) - maxFindingsShown; more > 0 {
		fmt.Fprintf(text, "%d more are mended.\n", more)
	}
	if len(r.Mended) > 0 {
		text.WriteString("\n")
	}
}

func (r *Report) writeRail(text *strings.Builder, t Terminal, rail *rail) {
	const mostIncasts = 3
	fmt.Fprintf(text, "rail %s: %d endpoints on %s; %s\n", rail.Name, len(rail.Endpoints), cmp.Or(rail.Devices(), "no device"), rail.Tally())
	if l, g := rail.Latency, rail.Gbps; g.Max > 0 {
		fmt.Fprintf(text, "min/median/max: latency %s/%s/%s us, bandwidth %s/%s/%s Gb/s\n",
			figure(l.Min), figure(l.Median), figure(l.Max), figure(g.Min), figure(g.Median), figure(g.Max))
	}
	if len(r.Endpoints) <= maxMatrixRows {
		text.WriteString(t.matrix(rail))
	}
	loads, omitted := r.loadsOf(rail.Name, mostIncasts)
	for _, l := range loads {
		fmt.Fprintf(text, "%s: %s\n", l.Title(), l.Summary())
	}
	if omitted > 0 {
		fmt.Fprintf(text, "incast: the JSON and HTML reports also list %s, no slower than these\n", finding.Count(omitted, "other receiver"))
	}
	text.WriteString("\n")
}

// matrix has a figure for each direction if there is room, and else a sign. It is empty if even that is too wide.
func (t Terminal) matrix(r *rail) string {
	const figureWidth = 8
	n, nameWidth := len(r.Endpoints), 0
	for _, e := range r.Endpoints {
		nameWidth = max(nameWidth, len(e.Name))
	}
	numberWidth := len(strconv.Itoa(n))
	margin, width, legend := numberWidth+nameWidth+2, figureWidth, "Gb/s from each row to each column (! slow, ? slow while others ran, - skipped):"
	if margin+n*width > t.Columns {
		width, legend = 1, "from each row to each column (. passed, X failed, ! slow, ? slow while others ran, - skipped):"
	}
	if margin+n*width > t.Columns {
		return ""
	}
	if len(r.cells) < n*(n-1) {
		legend = strings.TrimSuffix(legend, "):") + ", blank not paired):"
	}
	cells := make([]string, n*n)
	for _, c := range r.cells {
		cells[c.from*n+c.to] = t.cell(c.Pair, width)
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%s\n%*s", legend, margin, "")
	for column := 1; column <= n; column++ {
		if width == 1 {
			fmt.Fprint(&text, column%10)
		} else {
			fmt.Fprintf(&text, "%*d", width, column)
		}
	}
	for from, e := range r.Endpoints {
		row := fmt.Appendf(nil, "\n%*d %-*s ", numberWidth, from+1, nameWidth, e.Name)
		for _, cell := range cells[from*n:][:n] {
			row = fmt.Appendf(row, "%*s", width, cell)
		}
		text.Write(bytes.TrimRight(row, " "))
	}
	return text.String() + "\n"
}

func (t Terminal) cell(p *Pair, width int) string {
	c, sign, text := grey, "-", "-"
	switch p.State {
	case Passed:
		c, sign, text = green, ".", figure(p.Gbps)
	case Failed:
		c, sign, text = red, "X", "failed"
	case Slow:
		c, sign, text = red, "!", "!"+figure(p.Gbps)
	case Unconfirmed:
		c, sign, text = yellow, "?", "?"+figure(p.Gbps)
	case Skipped:
	}
	if width == 1 {
		return t.paint(c, sign)
	}
	return t.paint(c, fmt.Sprintf(" %*s", width-1, text))
}
