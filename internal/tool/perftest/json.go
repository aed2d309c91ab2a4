package perftest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs/gpu"
)

// saveJSON writes the file of --out_json anew. Scripts count on its having one key to a line, in this order.
func (t *test) saveJSON(r row, columns []column) {
	if t.writeJSON == nil {
		return
	}
	quoted := func(text string) string {
		encoded, _ := json.Marshal(text) // as any string can be
		return string(encoded)
	}
	member := func(key, value string) string { return quoted(key) + ": " + value }
	info := []string{member("test", quoted(strings.ReplaceAll(t.title(), " ", "_")))}
	for _, s := range t.settings() {
		info = append(info, member(s.key, either(s.isNumber, s.value, quoted(s.value))))
	}
	if t.library == gpu.CUDA {
		info = append(info, member("cuda_device", fmt.Sprint(t.gpu.Info().Index)))
	}
	results := []string{member("MsgSize", fmt.Sprint(r.size)), member("n_iterations", fmt.Sprint(r.iterations))}
	for _, c := range columns {
		results = append(results, member(c.key, fmt.Sprintf(c.format, c.value)))
	}
	text := fmt.Appendf(nil, "{\n\"test_info\": {\n%s\n},\n\"results\": {\n%s\n}\n}\n", strings.Join(info, ",\n"), strings.Join(results, ",\n"))
	t.shortfall = cmp.Or(t.shortfall, harness.During("cannot write the file of --out_json", t.writeJSON(text)))
}
