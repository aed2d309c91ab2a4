package krping

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/testenv"
)

func FuzzOptions(f *testing.F) {
	f.Add("client,addr=192.0.2.1,port=9999,count=10,size=4k,validate,name=a")
	f.Add("server,addr6=::1,port=0x10,persist,mem_mode=mw,fault=stall@3,timeout=0.5")
	f.Add(" CLIENT, addr=host.example ,port=1,bw,duplex,tx-depth=8,duration=1e3,tos=0x68,\r\n")
	f.Fuzz(func(t *testing.T, command string) {
		if name := NameIn(command); strings.ContainsAny(name, "/ \n\x00") || strings.HasPrefix(name, ".") {
			t.Fatalf("the name %q is no file name", name)
		}
		c, err := parse(command)
		if err != nil {
			testenv.Fails(t, err, unix.EINVAL)
		} else if c.role == "" || c.size < 1 || c.size > maxSize || c.count < 0 || c.txDepth < 1 || c.Timeout < 0 || c.Wait != nil && *c.Wait < 0 || c.port > 0xffff {
			t.Fatalf("accepted %+v", c)
		}
	})
}

func FuzzHello(f *testing.F) {
	for _, options := range []string{"size=1M,count=3,validate", "bw,duplex", "server_inv,read_inv", "fr"} {
		c, err := parse("client,addr=192.0.2.1,port=1," + options)
		testenv.Must(f, err)
		f.Add(c.hello(FastReg, membership{}), "size=2M")
	}
	f.Add([]byte(magic+"\x1b[2J failed\n"), "wlat")
	f.Fuzz(func(t *testing.T, data []byte, options string) {
		isUnprintable := func(r rune) bool { return r < ' ' || r > '~' }
		if reason := harness.ReasonIn(data); strings.ContainsFunc(reason, isUnprintable) || strings.Contains(reason, " failed") {
			t.Fatalf("a peer's reason came through as %q", reason)
		}
		decodeNotice(data)
		peerKindOf(data)
		c, err := parse("server,addr=192.0.2.1," + options)
		if err != nil {
			return
		}
		client := c
		client.adoptWelcome(data)
		if err := c.adopt(data); err != nil {
			testenv.Fails(t, err, unix.EPROTO)
		} else if c.size < 1 || c.size > maxSize || c.clientCount < 0 {
			t.Fatalf("adopted %+v", c)
		}
	})
}
