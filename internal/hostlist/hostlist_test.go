package hostlist

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/krpingd/krpingd/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestLists(t *testing.T) {
	for list, want := range map[string]string{
		"node[01-03],gpu7":         "node01 node02 node03 gpu7",
		"n[8-10,012]":              "n8 n9 n10 n012",
		"r[1-2]n[1-2].example":     "r1n1.example r1n2.example r2n1.example r2n2.example",
		"a b,,c, A":                "a b c",
		"root@a,192.0.2.[1-2],::1": "root@a 192.0.2.1 192.0.2.2 ::1",
		"2001:db8::1,a:8":          "2001:db8::1 a",
	} {
		got, err := Parse(list)
		testenv.Must(t, err)
		testenv.Equal(t, list, strings.Join(got, " "), want)
	}
}

func TestBadListsAreRefused(t *testing.T) {
	for list, want := range map[string]string{
		"":                                "names no host",
		"n[1-9999999]":                    "more than 65536",
		"a[1-999]b[1-999]c[1-999]":        "more than 65536",
		strings.Repeat("n[1-60000],", 99): "more than 65536",
		"a,-oProxyCommand=x":              "option",
		"a;reboot":                        "no host name",
		"$(id)":                           "no host name",
		"a\x1b[2J":                        "no ]",
		"fe80::1%$(id)":                   "no host name",
		"slots=8":                         "no host name",
		"a 8":                             "neither",
		"192.0.2":                         "neither",
		"a port=2222":                     "gives a port",
		"n[3-1]":                          "below its start",
		"n[a-c]":                          "not like",
		"n[]":                             "not like",
		strings.Repeat("n", 300):          "too long",
		"@/no/such/file":                  "no such file",
	} {
		if _, err := Parse(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q gives %v, not %q", list, err, want)
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	path := filepath.Join(t.TempDir(), "hosts")
	for _, text := range []string{
		"n1\nn2\nn3\n",
		"\ufeffn1\r\nn2\r\nn3",
		"\xff\xfen\x001\x00\n\x00n\x002\x00,\x00n\x003\x00",
		"# rack 1\n\n  n1 # caf\xe9\n\tn2,n3,\n",
		"n1 slots=8\nn2 slots = 8 max_slots=16\nn3:8\n",
		"n1\nn1\nn[1-3]\nn2\n",
	} {
		testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
		got, err := Parse("@" + path)
		testenv.Must(t, err)
		testenv.Equal(t, text, strings.Join(got, " "), "n1 n2 n3")
	}
	testenv.Must(t, os.WriteFile(path, []byte("n1\nn2 `id`\n"), 0o600))
	if _, err := ReadFile(path); err == nil || !strings.Contains(err.Error(), "hosts:2: ") {
		t.Errorf("the error %v does not name the line", err)
	}
}

func TestCompressedListsReadBack(t *testing.T) {
	testenv.Equal(t, "list", Compress(strings.Fields("n01 n02 n03 n07 gpu n9 n10")), "n[01-03,07],gpu,n[9-10]")
	rapid.Check(t, func(t *rapid.T) {
		hosts := rapid.SliceOfNDistinct(rapid.StringMatching(`[ab][019]{0,2}`), 1, 20, rapid.ID).Draw(t, "hosts")
		if got, err := Parse(Compress(hosts)); err != nil || !slices.Equal(got, hosts) {
			t.Fatalf("%s gives %v, %v", Compress(hosts), got, err)
		}
	})
}
