package report

import (
	"encoding/xml"
	"fmt"
	"io"

	"github.com/krpingd/krpingd/internal/finding"
)

type testSuite struct {
	XMLName   xml.Name   `xml:"testsuite"`
	Name      string     `xml:"name,attr"`
	Tests     int        `xml:"tests,attr"`
	Failures  int        `xml:"failures,attr"`
	Errors    int        `xml:"errors,attr"`
	Skipped   int        `xml:"skipped,attr"`
	Seconds   float64    `xml:"time,attr"`
	Timestamp string     `xml:"timestamp,attr"`
	Cases     []testCase `xml:"testcase"`
}

type testCase struct {
	Class   string   `xml:"classname,attr"`
	Name    string   `xml:"name,attr"`
	Failure *outcome `xml:"failure"`
	// Error says that the host was not fully tested.
	Error   *outcome `xml:"error"`
	Skipped *outcome `xml:"skipped"`
	Output  string   `xml:"system-out,omitempty"`
}

type outcome struct {
	Type    finding.Cause `xml:"type,attr,omitempty"`
	Message string        `xml:"message,attr"`
	Text    string        `xml:",chardata"`
}

// WriteJUnit has a test case for each host, and one for the findings that name none.
func (r *Report) WriteJUnit(to io.Writer) error {
	const className, wholeFabric = "krpingd.fabric", "the fabric"
	findings, figures := make(map[string][]*finding.Finding), make(map[string]string)
	for i := range r.Findings {
		f := &r.Findings[i]
		for _, host := range f.Hosts {
			findings[host] = append(findings[host], f)
		}
		if f.Hosts == nil {
			findings[wholeFabric] = append(findings[wholeFabric], f)
		}
	}
	for _, e := range r.Endpoints {
		figures[e.Host] += fmt.Sprintf("%s %v: latency %s us, bandwidth %s Gb/s\n", e.Interface, e.Addr, figure(e.LatencyUS), figure(e.Gbps))
	}
	for _, f := range r.Mended {
		for _, host := range f.Hosts {
			figures[host] += fmt.Sprintf("mended %s\n", f.Cause)
		}
		if f.Hosts == nil {
			figures[wholeFabric] += fmt.Sprintf("mended %s: %s\n", f.Cause, Subject(f))
		}
	}
	hosts := r.Hosts
	if findings[wholeFabric] != nil || figures[wholeFabric] != "" {
		hosts = append([]Host{{Name: wholeFabric}}, hosts...)
	}
	suite := testSuite{Name: "krpingd fabric", Tests: len(hosts), Seconds: r.Seconds, Timestamp: r.Started.Format("2006-01-02T15:04:05")}
	for _, h := range hosts {
		c := testCase{Class: className, Name: h.Name, Output: figures[h.Name]}
		for _, f := range findings[h.Name] {
			c.add(f)
		}
		switch {
		case c.Failure != nil:
			suite.Failures++
		case c.Error != nil:
			suite.Errors++
		case h.State == Skipped:
			c.Skipped = &outcome{Message: "it had no working partner"}
			suite.Skipped++
		}
		suite.Cases = append(suite.Cases, c)
	}
	text, err := xml.MarshalIndent(struct {
		XMLName xml.Name `xml:"testsuites"`
		Suite   testSuite
	}{Suite: suite}, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(to, "%s%s\n", xml.Header, text)
	}
	return err
}

func (c *testCase) add(f *finding.Finding) {
	// A finding that names thousands of hosts is repeated for each.
	message := fmt.Sprintf("%.1000s", f.Text)
	text := fmt.Sprintf("%s %s: %s\n%s\n", f.Severity, f.Cause, message, f.Cure)
	if f.Change != "" {
		text = fmt.Sprintf("(%s) %s", f.Change, text)
	}
	switch {
	case f.Severity == finding.Gap && c.Failure == nil && c.Error == nil:
		c.Error = &outcome{Type: f.Cause, Message: message, Text: text}
	case !f.IsError():
		c.Output += text
	case c.Failure == nil:
		c.Failure = &outcome{Type: f.Cause, Message: message, Text: text}
	default:
		c.Failure.Text += text
	}
}
