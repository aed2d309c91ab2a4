package dapltest

import (
	"bytes"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/testenv"
)

var someArguments = []string{
	"-T T -s host -i 5 -t 2 -w 3 -V -P -r client RW 100 3 server RR client SR 256 -f server SR 256 -f",
	"-T P -s ::1 -p 4 -m p -n 45278 RR 65536 2", "-T Q -s host",
	"-T S --name a --timeout=0.5 --fault stall@2 --background",
	"-T L -m 20 limit_ep", "-T F -f pz case1", "-TS -D own -R BE",
}

func withinLimits(t *testing.T, c *command) {
	if n := c.connections(); n < 0 || n > maxConnections || c.memory() < 0 || c.memory() > maxTestMemory || len(c.ops) > maxOps {
		t.Fatalf("accepted %+v", c)
	}
}

// What a client accepts, its server does.
func FuzzArguments(f *testing.F) {
	for _, line := range someArguments {
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, line string) {
		_, own, _ := harness.TakeOptions(strings.Fields(line))
		a, err := parse(own)
		if err != nil || a.kind == 0 {
			return
		}
		withinLimits(t, &a.command)
		body := make([]byte, controlLen)
		a.encode(make([]byte, controlLen), body)
		got, err := decodeCommand(a.kind, body)
		testenv.Must(t, err)
		testenv.Equal(t, "the server's memory", got.memory(), a.memory())
	})
}

func FuzzMessages(f *testing.F) {
	for _, line := range someArguments[:3] {
		a, err := parse(strings.Fields(line))
		testenv.Must(f, err)
		body := make([]byte, controlLen)
		a.encode(make([]byte, controlLen), body)
		f.Add(uint32(a.kind), bytes.TrimRight(body, "\x00"))
	}
	f.Add(uint32(0), []byte(refusalMark+"\x00no"))
	f.Fuzz(func(t *testing.T, kind uint32, message []byte) {
		if refusal := decodeRefusal(message); refusal != nil && len(refusal.Error()) > 4096 {
			t.Fatalf("a refusal has %d bytes", len(refusal.Error()))
		}
		body := make([]byte, controlLen)
		copy(body, message)
		if c, err := decodeCommand(testKind(kind), body); err == nil {
			withinLimits(t, &c)
		}
	})
}
