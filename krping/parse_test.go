package krping

import (
	"net/netip"
	"reflect"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/testenv"
)

const someClient = "client,addr=192.0.2.1,port=9999,"

func mustParse(t *testing.T, command string) config {
	t.Helper()
	c, err := parse(command)
	testenv.Must(t, err)
	c.trace = nil
	return c
}

func TestDefaults(t *testing.T) {
	got := mustParse(t, someClient)
	want := config{
		role: Client, addr: netip.MustParseAddr("192.0.2.1"), host: "192.0.2.1", port: 9999,
		size: 64, txDepth: 64, bounds: bounds{maxRetransmits: unset}, inline: unset, clientInline: unset, cpu: unset, Options: harness.NewOptions(harness.Assignment),
	}
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
	testenv.Equal(t, "the timeout", got.Timeout, 30*time.Second)
}

func TestSpellingsThatMeanTheSame(t *testing.T) {
	for spelling, plain := range map[string]string{
		", SIZE = 100 ,,\tValidate,\r\n": "size=100,validate",
		"size=0x10,count=010,tos=":       "size=16,count=8,tos=0",
		"bw,op=READ,mtu=4k":              "bw,op=read,mtu=4096",
		"size=4k":                        "size=4096",
		"size=4KiB":                      "size=4096",
		"size=2 MB":                      "size=2M",
		"size=100B":                      "size=100",
		"size=0x1b":                      "size=27",
		"duration=1s":                    "duration=1",
		"interval=100ms,wait=2m":         "interval=0.1,wait=120",
		"timeout=1m30s,interval=500us":   "timeout=90,interval=0.0005",
		"size=64M":                       "size=67108864",
		"size=1,size=2":                  "size=2",
		"server,client":                  "",
		"tx-depth=3":                     "txdepth=3",
		"read-inv,stag0":                 "read_inv,local_dma_lkey",
		"server_invalidate":              "server_inv",
		"dmamr":                          "mem_mode=dma",
		"mem_mode=REG":                   "mem_mode=fastreg",
		"mem_mode=window":                "mem_mode=mw",
		"fr=5":                           "fr",
		"timeout=.5":                     "timeout=0.500",
	} {
		if got, want := mustParse(t, someClient+spelling), mustParse(t, someClient+plain); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives %+v, and %q gives %+v", spelling, got, plain, want)
		}
	}
	testenv.Equal(t, "a tiny timeout", mustParse(t, someClient+"timeout=0.0000000001").Timeout, time.Nanosecond)
	testenv.Equal(t, "an address in brackets", mustParse(t, someClient+"addr=[::1]").addr, netip.IPv6Loopback())
	testenv.Equal(t, "a source in brackets", mustParse(t, someClient+"addr=::1,src=[::1]").source, netip.IPv6Loopback())
	testenv.Equal(t, "a zone", mustParse(t, someClient+"addr6=fe80::1%eth0").addr.Zone(), "eth0")
}

func TestBadCommands(t *testing.T) {
	for command, want := range map[string]string{
		"":                                  "must be either client or server",
		"server":                            "addr= is missing",
		"client,port=1":                     "addr= is missing",
		"client,addr=::1":                   "port= is missing",
		"server addr=::1":                   "options need commas",
		someClient + "verbos":               "Unrecognized option verbos (did you mean verbose?)",
		someClient + "port":                 "the port option requires an argument",
		someClient + "verbose=1":            "unexpected argument 1 to the verbose option",
		someClient + "count=abc":            "invalid numeric value in count=abc",
		someClient + "count=-1":             "invalid numeric value in count=-1",
		someClient + "count=+1":             "invalid numeric value",
		someClient + "count=1_000":          "invalid numeric value",
		someClient + "count=09":             "invalid numeric value",
		someClient + "count=2147483648":     "Invalid count 2147483648",
		someClient + "size=0":               "Invalid size 0 (valid range is 1 to 67108864)",
		someClient + "size=65M":             "Invalid size 68157440",
		someClient + "size=99999999999999k": "Invalid size 99999999999999",
		someClient + "size=k":               "invalid numeric value in size=k",
		someClient + "port=65536":           "Invalid port 65536",
		someClient + "txdepth=0":            "Invalid txdepth 0",
		someClient + "tos=256":              "Invalid tos 256",
		someClient + "fr=0":                 "Invalid fr 0",
		someClient + "bw,bw":                "Pick only one test",
		someClient + "addr=10.0.0.256":      "neither an IP address nor a host name",
		someClient + "addr=10.0.0.1:9999":   "give 10.0.0.1 and the port apart",
		someClient + "addr=[::1]:9999":      "give ::1 and the port apart",
		someClient + "duration=1d":          "a number and us, ms, s, m or h",
		someClient + "duration=-1s":         "give seconds",
		someClient + "size=4kk":             "invalid numeric value in size=4kk",
		someClient + "size=1G":              "Invalid size 1073741824",
		someClient + "addr=":                "neither an IP address nor a host name",
		someClient + "addr6=10.0.0.1":       "not an IPv6 address",
		someClient + "mem_mode=phys":        "use fastreg, mr, mw or dma",
		someClient + "dmamr,server_inv":     "server_inv needs mem_mode=fastreg or mw",
		someClient + "mem_mode=mw,read_inv": "read_inv needs mem_mode=fastreg",
		someClient + "name=1st":             "invalid name",
		someClient + "name=a/b":             "invalid name",
		someClient + "name=":                "invalid name",
		someClient + "dev=":                 "needs the name of a device",
		someClient + "src=here":             "not an IP address",
		someClient + "src=::1":              "not of one address family",
		someClient + "wait=-1":              "invalid numeric value in wait=-1: give seconds",
		someClient + "timeout=NaN":          "give seconds",
		someClient + "zzzz,size=0":          "Unrecognized option zzzz; Invalid size 0",
	} {
		t.Run(command, func(t *testing.T) {
			_, err := Parse(command)
			testenv.Fails(t, err, unix.EINVAL, want)
		})
	}
}
