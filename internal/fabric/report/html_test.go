package report

import (
	"bytes"
	"fmt"
	"html"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

// useThePage is added to it. It finds the red square by its colour, as a reader does.
const useThePage = `<script>
const canvas = document.querySelector("canvas"), form = document.querySelector("form"), seen = [];
function pointAtRed(kind) {
  const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height), box = canvas.getBoundingClientRect();
  let at = data.length - 4;
  const isRed = (at) => data[at] === 0xb3 && data[at + 1] === 0x26 && data[at + 3] === 255;
  while (at > 0 && !(isRed(at) && at / 4 % width > width / 4)) at -= 4;
  const scale = box.width / width;
  canvas.dispatchEvent(new MouseEvent(kind, { clientX: box.left + (at / 4 % width - 2) * scale, clientY: box.top + (Math.floor(at / 4 / width) - 2) * scale }));
  seen.push(form.querySelector("output").textContent, document.querySelector(".hint span").textContent);
}
pointAtRed("mousemove");
pointAtRed("click");
pointAtRed("mousemove");
form.from.value = "n0002";
form.to.value = "n0003";
form.dispatchEvent(new Event("input"));
seen.push(form.querySelector("output").textContent, document.title, document.querySelector("article").textContent,
  "loads: " + performance.getEntriesByType("resource").length, "wider: " + (document.documentElement.scrollWidth > innerWidth));
document.body.textContent = seen.join("|");
</script>`

func inChromium(t *testing.T, page []byte) string {
	folder := t.TempDir()
	testenv.Must(t, os.WriteFile(filepath.Join(folder, "page.html"), page, 0o600))
	flags := []string{"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND", "--user-data-dir=" + folder, "--window-size=1200,900", "--dump-dom"}
	if os.Geteuid() == 0 { // or it does not start
		flags = append(flags, "--no-sandbox")
	}
	dom, err := exec.CommandContext(testenv.Context(t), testenv.NeedProgram(t, "chromium"), append(flags, "file://"+folder+"/page.html")...).Output()
	testenv.Must(t, err)
	return html.UnescapeString(fmt.Sprintf("%.2000s", dom[max(bytes.Index(dom, []byte("<body>")), 0):]))
}

func TestOneBadPairCanBeSeenAndReadAtAnySize(t *testing.T) {
	testenv.NeedProgram(t, "chromium")
	for n, hints := range map[int][2]string{8: {"to each column.|", "to each column.|"}, 1024: {"A square is 8 by 8", "to each column. Click"}} {
		if testenv.Race() && n > 8 { // one goroutine writes it, ten times as slowly
			continue
		}
		var page bytes.Buffer
		testenv.Must(t, madeUp(n, hostile).WriteHTML(&page))
		failure := fmt.Sprintf("n0001 → n%04d: failed, %s|", n-1, hostile)
		testenv.Contains(t, inChromium(t, append(page.Bytes(), useThePage...)),
			failure, hints[0], failure, failure, hints[1], "n0002 → n0003: passed, 385 Gb/s, 2.5 µs|RDMA fabric test: failed|", hostile, "loads: 0|wider: false")
	}
}
