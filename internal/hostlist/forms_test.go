package hostlist

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/krpingd/krpingd/internal/testenv"
)

func readText(t *testing.T, text string) ([]string, error) {
	path := filepath.Join(t.TempDir(), "hosts")
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return ReadFile(path)
}

const (
	etcHosts = `127.0.0.1 localhost
127.0.1.1 gpu-1
255.255.255.255 broadcasthost
::1 ip6-localhost ip6-loopback
fe80::1%lo0 localhost
fe00::0 ip6-localnet
ff02::1 ip6-allnodes
169.254.169.254 metadata.internal
192.0.2.1 gpu-1.example gpu-1 worker
192.0.2.2	gpu-2 worker # the second
192.0.2.2 storage
198.51.100.2 gpu-2
2001:db8::1 gpu-1 six
2001:db8::3 gpu-3
`
	inventoryText = `; the lab
first
[gpus]
gpu[08:10] rack="a #1" # three
db-[a:c:2]
alias note='x y' ansible_host=192.0.2.7 ansible_port=22
[cpus]
alias
own ansible_user=me ansible_host="2001:db8::7"
[cluster:children]
gpus
[cluster:vars]
ansible_user = admin
port=8080
[all:vars]
ansible_user=ubuntu
ansible_ssh_common_args='-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null'
`
	sinfoRows = "debug*  up  infinite  2  idle#  n[1-2]\nempty  up  30:00  0  n/a\nlong  up  2-00:00:00  3  down*  n[2-3],gpu\n"
	nodeRows  = "n1  1  debug*  idle\nn1  1  long  idle\nn2  1  debug*  drain*\n"
	kubeRows  = "n1  Ready  control-plane  5d  v1.31.0\nn2  NotReady,SchedulingDisabled  <none>  5d  v1.31.0\n"
	wideRow   = "n1  Ready  <none>  5d  v1.31.0  192.0.2.1  <none>  Ubuntu 22.04.4 LTS  5.15.0  containerd://1.7.2\n"
)

func TestTheListsOfClustersAreRead(t *testing.T) {
	for text, want := range map[string]string{
		etcHosts:                "192.0.2.1 192.0.2.2 2001:db8::3",
		inventoryText:           "ubuntu@first admin@gpu08 admin@gpu09 admin@gpu10 admin@db-a admin@db-c admin@192.0.2.7 me@2001:db8::7",
		"a ansible_host=b\nc\n": "b c",
		"[g]\na\n[g:children]\nh\n[h:children]\ng\n": "a",
		"[g]\nlocalhost ansible_connection=local\n":  "localhost",
		"me@a ansible_host=b\n":                      "me@b",
		"server\nclient\n":                           "server client",
		"gpu[1:2]\n":                                 "gpu1 gpu2",

		"a np=8\n":                                      "a",
		"a b\nc:8\n":                                    "a b c",
		"192.0.2.1 192.0.2.2\n":                         "192.0.2.1 192.0.2.2",
		"192.0.2.1, b\nc 192.0.2.4\n":                   "192.0.2.1 b c 192.0.2.4",
		"a\ndown\nhost:8\nnode slots=2\nb,idle\n":       "a down host node b idle",
		"a 4\n192.0.2.2 16\nc 2 d 2\n":                  "a 192.0.2.2 c d",
		"a slots=8 user=me port=22\nme@b:4 ifhn=b-ib\n": "me@a me@b",
		"a 40 all.q@a.example UNDEFINED\nb.example 2 all.q@b 0,0:0,1\n": "a b.example",

		sinfoRows: "n1 n2 n3 gpu",
		"PARTITION AVAIL TIMELIMIT NODES STATE NODELIST\n" + sinfoRows: "n1 n2 n3 gpu",
		nodeRows: "n1 n2",
		"NODELIST NODES PARTITION STATE\n" + nodeRows:                                                              "n1 n2",
		"Fri Jan 01 06:35:30 2027\nNODELIST NODES STATE REASON\nn1 1 down* Not responding\n":                       "n1",
		"PARTITION NODES STATE RESERVATION NODELIST\ndebug 2 idle n[1-2]\n":                                        "n1 n2",
		"REASON USER TIMESTAMP NODELIST\nNot responding root 2027-01-01T06:00:00 n[1-2]\n":                         "n1 n2",
		"PARTITION AVAIL TIMELIMIT NODES(A/I/O/T) NODELIST\np up infinite 0/2/0/2 n[1-2]\nq up infinite 0/0/0/0\n": "n1 n2",
		"HOSTNAMES\nn1\nn2\n": "n1 n2",

		kubeRows: "n1 n2",
		"NAME STATUS ROLES AGE VERSION\n" + kubeRows: "n1 n2",
		wideRow: "n1",
		"NAME STATUS ROLES AGE VERSION INTERNAL-IP EXTERNAL-IP OS-IMAGE KERNEL-VERSION CONTAINER-RUNTIME\n" + wideRow: "n1",
		"node/n1\nnode/n2\n": "n1 n2",
	} {
		for _, saved := range []string{text, "\ufeff# a comment\r\n\r\n" + strings.ReplaceAll(text, "\n", " \r\n")} {
			if got, err := readText(t, saved); err != nil || strings.Join(got, " ") != want {
				t.Errorf("%q gives %q, %v, want %q", saved, got, err, want)
			}
		}
	}
}

func TestAmbiguousLinesAreRefusedWithTheirNumber(t *testing.T) {
	for text, want := range map[string]string{
		"a\n192.0.2.2 b\n":                         `2: "192.0.2.2 b" may be one host`,
		"192.0.2.2 b\n":                            `1: "192.0.2.2 b" may be one host`,
		"a 192.0.2.1\nb 192.0.2.2\n":               `1: "a 192.0.2.1" may be one host`,
		"192.0.2.1 worker a\n192.0.2.2 worker b\n": `2: "192.0.2.2 worker b" has only some of the names of line 1`,
		"a\nb port=2222\n":                         `2: "port=2222" gives a port`,
		"a:2222\n":                                 `1: "a:2222" may end in a port`,
		"me@a user=you\n":                          `1: "me@a" is also given the user`,
		"a addr=b\n":                               `1: "addr=b" is no host name`,
		"a slots= b\n":                             `1: "slots=b" is no host name`,
		"node01,02\n":                              `1: "02" is neither`,
		"node1, 2\n":                               `1: "2" is neither`,
		"n[1-4] idle\n":                            `1: "idle" looks like a state`,
		"a\nHost b\n":                              `2: "Host" looks like a state or a heading`,
		"hostname,ip\na,192.0.2.1\n":               `1: "hostname,ip" looks like a heading`,
		"host,rack\nn1,r1\n":                       `1: "host,rack" looks like a heading`,
		"n1 gpu:8\nn2 gpu:8\n":                     `2: "gpu:8" is also on line 1`,
		"n1,r1\nn2,r1\n":                           `2: "r1" is also on line 1`,
		"n1 free\nn2 job-exclusive\n":              `1: "free" looks like a state`,
		"n1 ok\n":                                  `1: "ok" looks like a state`,
		"n1 192.0.2.1 r1\nn2 192.0.2.2 r2\n":       `1: "n1 192.0.2.1 r1" may be one host`,
		"NAMESPACE NAME\nx a\n":                    `1: the column NAME follows`,
		"NODES NODELIST\n3 gpu1,gp\n":              `2: "gpu1,gp" has 2 hosts`,
		"PARTITION STATE NODELIST\ndebug idle\n":   `2: the line has 2 columns`,
		"NAME STATUS ROLES AGE VERSION\nError from server\n": `2: the line has 3 columns`,

		"[g]\na:8\n":                              `2: "a:8" gives a port`,
		"[g]\na Ansible_Host=b\n":                 `2: "Ansible_Host=b" has capital letters`,
		"[g]\na b\n":                              `2: "b" is not like NAME=VALUE`,
		"[g]\na x=\"open ansible_host=b\n":        `2: "\"" is not like NAME=VALUE`,
		"[g]\na ansible_port=2222\n":              `2: "ansible_port=2222" gives a port`,
		"[g]\na\n[all:vars]\nansible_port=2222\n": `4: "ansible_port=2222" gives a port`,
		"[g]\na\n[g:vars]\nansible_host=b\n":      `4: ansible_host is set for a whole group`,
		"[g]\na\n[g:vars]\nb\n":                   `4: "b" is not like NAME=VALUE`,
		"a ansible_host=\"{{ ip }}\"\n":           `1: "ansible_host={{ ip }}" is empty or is a template`,
		"a ansible_host=b\na ansible_host=c\n":    `2: "a" is given both "b" and "c"`,
		"a ansible_host=-oProxyCommand\n":         `1: "-oProxyCommand" begins with -`,
		"a ansible_connection=docker\n":           `1: "ansible_connection=docker" does not reach`,
		"a ansible_ssh_common_args='-J gate'\n":   `1: "ansible_ssh_common_args=-J gate" may lead ssh`,
		"[g]\na\n[h]\na\n[g:vars]\nansible_user=x\n[h:vars]\nansible_user=y\n": `2: the groups of "a" give it both`,
	} {
		if got, err := readText(t, text); err == nil || !strings.Contains(err.Error(), "hosts:"+want) {
			t.Errorf("%q gives %q, %v, want the error %s", text, got, err, want)
		}
	}
}

func TestALongFileInUTF16IsReadToItsEnd(t *testing.T) {
	text, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.Repeat("first\n", 100_000) + "last\n")
	testenv.Must(t, err)
	got, err := readText(t, text)
	testenv.Must(t, err)
	testenv.Equal(t, "the hosts", strings.Join(got, " "), "first last")
}

// Work that grew with the square of these files would outlast the test's time limit.
func TestTheLargestFilesTakeBoundedWork(t *testing.T) {
	numbered := func(format string, n int) string {
		var text strings.Builder
		for i := range n {
			fmt.Fprintf(&text, format, i, i+1)
		}
		return text.String()
	}
	for want, text := range map[int]string{
		60000: "n[1-60000][" + strings.Repeat(" ", 900_000) + "1]",
		50000: "[g0]\nn[1:50000] " + strings.Repeat("a=b ", 50_000) + "\n" + numbered("[g%[2]d:children]\ng%[1]d\n", 25_000),
		30000: numbered("2001:db8::%x n%d all\n", 30_000),
		1:     "NODELIST" + strings.Repeat(" A", 200_000) + "\nn" + strings.Repeat(" x", 200_000),
		0:     "[g]\n" + strings.Repeat("n[1:60000]\n", 50_000),
	} {
		got, _ := readText(t, text)
		testenv.Equal(t, "the number of hosts", len(got), want)
	}
}
