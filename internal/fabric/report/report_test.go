package report

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// formatOne is a real run's report. It never changes.
const formatOne = "testdata/format1.json"

func readFormatOne(t *testing.T) *Report {
	r, err := ReadBaseline(formatOne)
	testenv.Must(t, err)
	return r
}

func TestFormatOneOpensWhole(t *testing.T) {
	stored, err := os.ReadFile(formatOne)
	testenv.Must(t, err)
	var written bytes.Buffer
	testenv.Must(t, readFormatOne(t).WriteJSON(&written))
	var want, got map[string]json.RawMessage
	testenv.Must(t, errors.Join(json.Unmarshal(stored, &want), json.Unmarshal(written.Bytes(), &got)))
	for field, value := range want {
		testenv.Equal(t, field, string(got[field]), string(value))
	}
}

func TestAReportAsPeopleSaveIt(t *testing.T) {
	stored, err := os.ReadFile(formatOne)
	testenv.Must(t, err)
	var indented bytes.Buffer
	testenv.Must(t, json.Indent(&indented, stored, "", "\t"))
	r, err := Read(strings.NewReader("\ufeff" + strings.ReplaceAll(indented.String(), "\n", "\r\n")))
	testenv.Must(t, err)
	testenv.Equal(t, "the same", reflect.DeepEqual(r, readFormatOne(t)), true)

	for text, want := range map[string]string{
		"": "empty", string(stored[:2000]): "cut short", `{"format":2,"pairs":7}`: "upgrade", `{"format":1,"verdict":"passed"}`: "no endpoints", "<html>": "not the JSON",
	} {
		_, err := Read(strings.NewReader(text))
		testenv.Contains(t, fmt.Sprint(err), want)
	}
}

func TestFiguresKeepThreeDigits(t *testing.T) {
	for value, want := range map[float64]string{0: "-", 0.0012345: "0.00123", 0.9996: "1", 2.3: "2.3", 391.5: "392", 123456: "123000"} {
		testenv.Equal(t, "figure", figure(stats.Round(value)), want)
	}
}

// madeUp has every pair of n endpoints. The second is at fault, and text is wherever a peer's can be.
func madeUp(n int, text string) *Report {
	r := &Report{Format: Format, Checks: []string{text}, Version: "1"}
	for i := range n {
		name := fmt.Sprintf("n%04d", i)
		r.Hosts = append(r.Hosts, Host{Name: name})
		r.Endpoints = append(r.Endpoints, Endpoint{Name: name, Host: name, Rail: text, Interface: text, Device: text, State: Passed})
	}
	for i, from := range r.Hosts {
		for j, to := range r.Hosts {
			p := Pair{From: from.Name, To: to.Name, State: Passed, LatencyUS: 2.5, Gbps: float64(380 + (i+j)%10)}
			if i == 1 && j == n-1 {
				p = Pair{From: from.Name, To: to.Name, State: Failed, Error: text}
			}
			if i != j {
				r.Pairs = append(r.Pairs, p)
			}
		}
	}
	r.SetFindings(finding.List{
		{Cause: finding.Memlock, Hosts: []string{"n0000"}, Text: "A risk."},
		{Cause: finding.Blocked, Hosts: []string{"n0001"}, Text: text, Cure: finding.Cure{Command: text}, Endpoints: []string{"n0001"}},
	})
	return r
}

func TestTheSummaryHasFindingsFirstAndAMatrixIfItFits(t *testing.T) {
	for n, want := range map[int]string{3: "2 n0001      381          failed\n", 40: " 2 n0001 . .....................................X\n", 100: ""} {
		var text strings.Builder
		testenv.Must(t, madeUp(n, "x").WriteText(&text, Terminal{Columns: 80}))
		testenv.Contains(t, text.String(), "error blocked: x", "warning memlock", "directions passed, 1 failed", want, "failed: ",
			"at fault: n0001")
		testenv.Equal(t, "has a matrix", strings.Contains(text.String(), "each row"), want != "")
		testenv.Equal(t, "has colour", strings.Contains(text.String(), "\x1b"), false)
	}
	var text strings.Builder
	testenv.Must(t, madeUp(3, "x").WriteText(&text, Terminal{Columns: 80, HasColour: true}))
	testenv.Contains(t, text.String(), "\x1b[32m     381\x1b[0m", "\x1b[1;31m  failed\x1b[0m")
}

const hostile = `</script><script>document.title="taken"</script><img src=x onerror='document.title="taken"'>]]>&amp;`

func TestJUnitHasACaseForEachHostAndKeepsTextAsText(t *testing.T) {
	var text bytes.Buffer
	testenv.Must(t, madeUp(3, hostile).WriteJUnit(&text))
	var all struct {
		Suite testSuite `xml:"testsuite"`
	}
	testenv.Must(t, xml.Unmarshal(text.Bytes(), &all))
	testenv.Equal(t, "counts", fmt.Sprint(all.Suite.Tests, all.Suite.Failures, len(all.Suite.Cases)), "3 1 3")
	testenv.Equal(t, "failure", all.Suite.Cases[1].Failure.Message, hostile)
	testenv.Contains(t, all.Suite.Cases[0].Output, "warning memlock")
}

func TestFilesStayAsTheyAreUntilThereIsAReport(t *testing.T) {
	old, fresh := filepath.Join(t.TempDir(), "old"), filepath.Join(t.TempDir(), "fresh")
	testenv.Must(t, os.WriteFile(old, []byte("kept"), 0o600))
	outputs, err := Open(Paths{JSON: old, HTML: fresh}, Inputs{})
	testenv.Must(t, err)
	outputs.Close()
	text, err := os.ReadFile(old)
	testenv.Must(t, err)
	testenv.Equal(t, "the old file", string(text), "kept")
	_, err = os.Stat(fresh)
	testenv.Fails(t, err, os.ErrNotExist)
}
