package report

import (
	"bytes"
	"context"
	"fmt"
	"image"
	"image/color"
	"image/png"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/testenv"
)

// A browser is one tab of headless Chromium.
type browser struct {
	*testing.T
	ctx context.Context
}

func TestThePage(t *testing.T) {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(testenv.NeedProgram(t, "chromium")), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND"),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.WindowSize(1200, 1600)) // As root, it does not start with its sandbox.
	allocator, stopChromium := chromedp.NewExecAllocator(t.Context(), options...)
	defer stopChromium()
	ctx, closeTab := chromedp.NewContext(allocator)
	defer closeTab()
	testenv.Must(t, chromedp.Do(ctx))
	for name, test := range map[string]func(browser){
		"colour follows the state": testColours, "a fault shows in greyscale and in dark mode": testContrast, "it prints whole": testPrinting,
		"zoom": testZoom, "the pointer": testPointer, "search and links": testSearch, "a quick run": testQuickRun,
		"rails, long names and causes": testOverview, "text stays text": testHostileText,
	} {
		t.Run(name, func(t *testing.T) {
			limited, cancel := context.WithTimeout(ctx, testenv.Patience)
			defer cancel()
			test(browser{t, limited})
		})
	}
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.Helper()
	testenv.Must(b, chromedp.Do(b.ctx, steps...))
}

func result[T any](b browser, action chromedp.Action[T]) T {
	b.Helper()
	value, err := chromedp.Run(b.ctx, action)
	testenv.Must(b, err)
	return value
}

func (b browser) open(r *Report) {
	var page bytes.Buffer
	testenv.Must(b, r.WriteHTML(&page))
	path := filepath.Join(b.TempDir(), "page.html")
	testenv.Must(b, os.WriteFile(path, page.Bytes(), 0o600))
	b.do(chromedp.Navigate("file://" + path))
}

func (b browser) value(expression string) string {
	b.Helper()
	return result(b, chromedp.Evaluate[string]("String("+expression+")"))
}

func (b browser) text(selector string) string {
	b.Helper()
	return b.value(fmt.Sprintf("[...document.querySelectorAll(%q)].map((e) => e.textContent).join('|')", selector))
}

func (b browser) awaitText(selector, phrase string) {
	b.Helper()
	testenv.Eventually(b, selector+" has "+phrase, func() bool { return strings.Contains(b.text(selector), phrase) })
}

// centre returns the middle of the squares of one class in the first map, in the pixels of the window.
func (b browser) centre(class string) (x, y float64) {
	at := result(b, chromedp.Evaluate[[2]float64](`{
		const path = document.querySelector(".maps path.`+class+`");
		path.scrollIntoView({ block: "center" });
		const box = path.getBoundingClientRect();
		[box.x + box.width / 2, box.y + box.height / 2];
	}`))
	return at[0], at[1]
}

// blocks is the size at which a square of the map has four pairs.
const blocks = 130

func setPair(r *Report, from, to int, change func(*Pair)) {
	for i, p := range r.Pairs {
		if p.From == r.Endpoints[from].Name && p.To == r.Endpoints[to].Name {
			change(&r.Pairs[i])
		}
	}
}

func testColours(b browser) {
	r := madeUp(8, "x")
	for i := range r.Pairs { // Most pairs have missed a bound, so the median is a slow figure.
		r.Pairs[i].State, r.Pairs[i].Gbps = Slow, 100
	}
	setPair(r, 2, 3, func(p *Pair) { p.State, p.Gbps = Passed, 390 })
	b.open(r)
	testenv.Equal(b, "the colours", b.value(`[...document.querySelector(".maps svg").querySelectorAll("path")]
		.map((p) => p.classList + p.getAttribute("d").match(/M/g).length).sort()`), "best1,slow55")

	r = madeUp(blocks, "x")
	setPair(r, 10, 20, func(p *Pair) { *p = Pair{From: p.From, To: p.To, State: Skipped} })
	setPair(r, 11, 21, func(p *Pair) { p.State = Slow })
	b.open(r)
	testenv.Equal(b, "a slow pair beside a skipped one", b.value(`["slow", "skipped"].map((c) => document.querySelectorAll(".maps path." + c).length)`), "2,0")
}

func testContrast(b browser) {
	r := madeUp(blocks, "x")
	setPair(r, 60, 90, func(p *Pair) { p.State = Slow })
	b.open(r)
	for _, scheme := range []string{"dark", "light"} {
		features := []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: features})
		testenv.Must(b, err)
		greyAt := func(class string, left int) int {
			x, y := b.centre(class)
			picture, err := png.Decode(bytes.NewReader(result(b, chromedp.CaptureScreenshot())))
			testenv.Must(b, err)
			at := image.Pt(int(x)-left, int(y))
			return int(color.GrayModel.Convert(picture.At(at.X, at.Y)).(color.Gray).Y)
		}
		for _, class := range []string{"failed", "slow"} {
			bad, good := greyAt(class, 0), greyAt(class, 40)
			if max(bad-good, good-bad) < 100 || (good < 128) != (scheme == "dark") {
				b.Errorf("in %s mode, a %s square has the grey %d, and a good one has %d", scheme, class, bad, good)
			}
		}
	}
}

func testPrinting(b browser) {
	b.open(madeUp(40, "the pair's own error"))
	b.do(chromedp.Focus(chromedp.CSS(".maps svg")), chromedp.KeyEvent(kb.Enter))
	b.awaitText(".reading", "This is a part of the rail")
	read := exec.CommandContext(b.ctx, testenv.NeedProgram(b, "pdftotext"), "-layout", "-", "-")
	read.Stdin = bytes.NewReader(result(b, chromedp.PrintToPDF()))
	out, err := read.Output()
	testenv.Must(b, err)
	text := strings.Join(strings.Fields(string(out)), " ")
	testenv.Contains(b, text, "Each row sends to each column.", "n0001 n0039 failed - - the pair's own error", "n0000 passed", "n0039 passed")
	testenv.Equal(b, "the paper has a zoomed map", strings.Contains(text, "a part of the rail"), false)
	b.awaitText(".reading", "This is a part of the rail")
}

func testZoom(b browser) {
	const zoomed, whole = "the rows are n0000 to n0016, and the columns are n0113 to n0129", "A square is 2 by 2"
	b.open(madeUp(blocks, "x"))
	b.do(chromedp.Focus(chromedp.CSS(".maps svg")), chromedp.KeyEvent(kb.Enter))
	b.awaitText(".reading", zoomed)
	b.do(chromedp.KeyEvent(kb.ArrowDown))
	b.awaitText("#tip", "n0002 → n0129: passed, 381 Gb/s")
	b.do(chromedp.Reload())
	b.awaitText(".reading", zoomed)
	b.value("history.back()")
	b.awaitText(".reading", whole)
	b.value("history.forward()")
	b.awaitText(".reading", zoomed)
	b.do(chromedp.Focus(chromedp.CSS(".maps svg")), chromedp.KeyEvent(kb.Escape))
	b.awaitText(".reading", whole)
}

func testPointer(b browser) {
	b.open(madeUp(blocks, "no answer"))
	x, y := b.centre("failed")
	b.do(chromedp.MouseEvent("mouseMoved", x, y))
	b.awaitText("#tip", "n0001 → n0129: failed, no answer")
	testenv.Equal(b, "the text is at the pointer", b.value(fmt.Sprintf(`((box) => Math.hypot(box.x - %v, box.y - %v) < 30)(tip.getBoundingClientRect())`, x, y)), "true")
	b.do(chromedp.MouseClickXY(x, y))
	b.awaitText(".reading", "the rows are n0000 to")
}

// withRails gives each of n hosts a port in each rail, and a few partners. The second host is at fault.
func withRails(n, rails int, name string) *Report {
	r := &Report{Format: Format}
	for i := range n {
		r.Hosts = append(r.Hosts, Host{Name: fmt.Sprintf(name, i), Kernel: "6.8.0"})
	}
	for rail := range rails {
		nameOf := func(i int) string { return fmt.Sprint(r.Hosts[i%n].Name, "/eth", rail) }
		for i, h := range r.Hosts {
			r.Endpoints = append(r.Endpoints, Endpoint{
				Name: nameOf(i), Host: h.Name, Rail: fmt.Sprint("rail", rail), Leaf: fmt.Sprint("leaf", i/32), State: Passed, Gbps: 390, LatencyUS: 3,
				Addr: netip.AddrFrom4([4]byte{10, byte(rail), byte(i >> 8), byte(i)}), GUID: "0002:c903:0001:0002", PCI: "0000:3b:00.0",
			})
			r.Pairs = append(r.Pairs, Pair{From: nameOf(i), To: nameOf(i + 1), State: Passed, Gbps: 391, LatencyUS: 3},
				Pair{From: nameOf(i + 1), To: nameOf(i), State: Passed, Gbps: 389, LatencyUS: 3})
		}
	}
	r.SetFindings(finding.List{{Cause: finding.Loss, Hosts: []string{r.Hosts[1].Name}, Endpoints: []string{r.Endpoints[1].Name},
		Text: r.Hosts[1].Name + " loses packets from gpu[02-03]."}})
	return r
}

func testSearch(b browser) {
	b.open(withRails(8, 2, "gpu%02d"))
	b.do(chromedp.Click(chromedp.CSS("header a")))
	b.awaitText("#found", "gpu01: failed")
	testenv.Contains(b, b.text("#found"), "Packets are lost", "gpu01/eth1 (10.1.0.1, at leaf0)", "GUID 0002:c903:0001:0002, PCI 0000:3b:00.0, Linux 6.8.0")
	testenv.Equal(b, "the links of the finding", b.text("article a"), "gpu01|gpu01|gpu[02-03]")
	testenv.Equal(b, "names that are no links", b.value(`document.querySelectorAll(".maps svg > text:not(.value), .endpoints td:first-child:not(:has(a))").length`), "0")
	both := []string{"gpu03/eth1 → gpu04/eth1: passed, 391 Gb/s", "gpu04/eth1 → gpu03/eth1: passed, 389 Gb/s"}
	for query, phrases := range map[string][]string{
		"gpu03 gpu04": both, "gpu[03-04]": both, "10.1.0.3, GPU04/eth1": both, "gpu03": {both[1], both[0]},
		"gpu02 gpu06": {"were not tested with each other"}, "cpu9": {"No host of this report has"},
	} {
		b.value(`input.value = ""`)
		b.do(chromedp.SendKeys(chromedp.CSS("#search input"), query))
		testenv.Contains(b, b.text("#found"), phrases...)
	}
}

func testQuickRun(b browser) {
	const hosts = 2048
	b.open(withRails(hosts, 1, "n%04d"))
	testenv.Contains(b, b.text(".reading")+b.text(".leaves summary"), "Each square is one endpoint", "leaf by leaf", "Leaves, the worst first (64)")
	testenv.Equal(b, "the rows", b.value(`document.querySelectorAll(".endpoints td:first-child").length`), fmt.Sprint(hosts))
	b.do(chromedp.MouseClickXY(b.centre("failed")))
	b.awaitText("#found", "n0001: failed")
}

func testOverview(b browser) {
	b.open(withRails(16, 8, "research-cluster-h100-rack-17-node-%03d.datacentre.example.org"))
	testenv.Equal(b, "the rails at the top", b.value(`document.querySelectorAll("section:first-of-type#rails td a").length`), "8")
	testenv.Contains(b, b.text("#rails tr.failed"), "1 error, though no single one")
	testenv.Contains(b, b.text("article h3"), "Packets are lost")
	testenv.Contains(b, b.text(".maps a text"), "researc…k-17-node-015/eth7")
	testenv.Equal(b, "labels that are cut off", b.value(`[...document.querySelectorAll(".maps a")].filter((a) =>
		a.getBoundingClientRect().x < a.closest("svg").getBoundingClientRect().x).length`), "0")
	testenv.Equal(b, "wider than the window", b.value("document.documentElement.scrollWidth > innerWidth"), "false")
}

func testHostileText(b browser) {
	b.open(madeUp(8, hostile))
	b.do(chromedp.SendKeys(chromedp.CSS("#search input"), "n0001"))
	testenv.Contains(b, b.text("article"), hostile)
	testenv.Contains(b, b.text("#found"), "n0001 → n0007: failed, "+hostile)
	testenv.Equal(b, "the page", b.value(`[document.title, document.images.length, performance.getEntriesByType("resource").length]`), "RDMA fabric test: failed,0,0")
}
