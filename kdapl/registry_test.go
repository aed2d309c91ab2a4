package kdapl

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// A nic has two ports, or cannot be asked.
type nic struct {
	verbs.Device
	broken error
}

func newNIC(name string, broken error) nic { return nic{iwarp.New(iwarp.Config{Name: name}), broken} }

func (n nic) Ports() ([]verbs.Port, error) {
	return []verbs.Port{{Number: 1, State: "down"}, {Number: 2, State: "active", Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.2")}}}, n.broken
}

func listing(r *Registry) string {
	var text strings.Builder
	for _, a := range r.Adapters() {
		if a.Err != nil {
			fmt.Fprintf(&text, "%s: %v\n", a.Name, a.Err)
		} else {
			fmt.Fprintln(&text, a.Name, a.Device, a.Port, a.Addrs)
		}
	}
	return text.String()
}

func line(name, params string) string {
	return fmt.Sprintf(`%s u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "%s" ""`+"\n", name, params)
}

func TestEntriesPickTheirDevices(t *testing.T) {
	r := registryOf(iwarp.New(iwarp.Config{}), newNIC("nic0", nil), newNIC("nic1", unix.EACCES))
	conf := line("by-port", "nic0 2") + line("by-device", "nic0 0") + line("by-nic-address", "127.0.0.2 0") + line("by-address", "127.0.0.3 0") +
		line("second-counts", "gone0 0") + line("second-counts", "iwarp0 1") + line("second-counts", "nic0 1") +
		line("iwarp0a", "127.0.0.4 0") + line("no-port", "nic0 3") + line("no-device", "gone0 1") + line("foreign", "192.0.2.99 0") +
		line("broken", "nic1 1") + strings.Replace(line("off", "nic0 1"), " default", " nondefault", 1)
	testenv.Equal(t, "the number of problems", len(r.Load("dat.conf", strings.NewReader(conf))), 0)
	testenv.Equal(t, "the registry", listing(r), `iwarp0a iwarp0 1 [127.0.0.4]
nic0a nic0 1 []
nic0b nic0 2 [127.0.0.2]
nic1a: permission denied
by-port nic0 2 [127.0.0.2]
by-device nic0 1 []
by-nic-address nic0 2 [127.0.0.2]
by-address iwarp0 1 [127.0.0.3]
second-counts iwarp0 1 [0.0.0.0 ::]
no-port: device nic0 has no port 3
no-device: there is no device or interface gone0
foreign: 192.0.2.99 is not an address of this machine
broken: permission denied
off nic0 1 []
`)
	testenv.Must(t, r.Add(line("by-interface", "lo 0")))
	testenv.Contains(t, listing(r), "by-interface iwarp0 1 [127.0.0.1")

	_, err := r.Open("no-device", IAConfig{})
	testenv.Fails(t, err, ErrProviderNotFound, "cannot open adapter no-device: there is no device or interface gone0")
	testenv.Equal(t, "the errno", errno.Of(err), unix.ENODEV)
	_, err = r.Open("nic0c", IAConfig{})
	testenv.Fails(t, err, Code(0x800a0062), `no adapter "nic0c"; there is iwarp0a, nic0a, nic0b, by-port,`, "and 5 that cannot be used")
}

func TestConfAsPeopleWriteIt(t *testing.T) {
	const tail = ` nonthreadsafe default lib dapl.2.0 "iwarp0 1" ""`
	utf16 := "\xff\xfe" + strings.Join(strings.Split("a u2.0"+tail+"\r\n", ""), "\x00") + "\x00"
	for conf, name := range map[string]string{
		"a k1.1" + tail:                            "a",
		"\ufeffa u1.2" + tail + "\r\n\r\n":         "a",
		"# old Mac\ra u2.0" + tail + "\r":          "a",
		"\t a\tk2.0\t" + tail + "\t# why\n":        "a",
		"a#b u2.0" + tail + "# no blank before it": "a#b",
		`"a \"b\\" "u2.0"` + tail:                  `a "b\`,
		utf16:                                      "a",
	} {
		r := registryOf(iwarp.New(iwarp.Config{}))
		testenv.Equal(t, "the problems of "+conf, fmt.Sprint(r.Load("f", strings.NewReader(conf))), "[]")
		testenv.Equal(t, "the registry", listing(r), "iwarp0a iwarp0 1 [0.0.0.0 ::]\n"+name+" iwarp0 1 [0.0.0.0 ::]\n")
	}
}

func TestFormsOfField7(t *testing.T) {
	for params, want := range map[string]string{
		"localhost 0": "iwarp0 1 [127.0.0.1", "127.3 0": "iwarp0 1 [127.0.0.3]", "0x7f000004": "iwarp0 1 [127.0.0.4]",
		"0177.0.0.5 0": "iwarp0 1 [127.0.0.5]", "::ffff:127.0.0.6 0": "iwarp0 1 [127.0.0.6]", " lo  none ": "iwarp0 1 [127.0.0.1",
		"nic0 0x2": "nic0 2 ", "nic0 2nd": "nic0 2 ", "nic0 2 and more": "nic0 2 ", "nic0": "nic0 1 ",
	} {
		r := registryOf(iwarp.New(iwarp.Config{}), newNIC("nic0", nil))
		testenv.Must(t, r.Add(line("x", params)))
		testenv.Contains(t, listing(r), "\nx "+want)
	}
}

func TestNondefaultEntryComesLast(t *testing.T) {
	nondefault := func(name, params string) string {
		return strings.Replace(line(name, params), " default", " nondefault", 1)
	}
	r := registryOf(iwarp.New(iwarp.Config{}))
	conf := nondefault("both", "127.0.0.2") + line("both", "127.0.0.3") + nondefault("iwarp0a", "127.0.0.4") +
		line("absent", "gone0") + nondefault("absent", "127.0.0.5")
	testenv.Equal(t, "the number of problems", len(r.Load("dat.conf", strings.NewReader(conf))), 0)
	testenv.Equal(t, "the registry", listing(r), "iwarp0a iwarp0 1 [0.0.0.0 ::]\nboth iwarp0 1 [127.0.0.3]\nabsent iwarp0 1 [127.0.0.5]\n")
}

func TestBadLineSpoilsNoOther(t *testing.T) {
	for bad, want := range map[string]string{
		`"" u2.0 threadsafe default l d.2.0 "lo 0" ""`:  "field 1 (ia_name)",
		`b 2.0 threadsafe default l d.2.0 "lo 0" ""`:    `field 2 (api_ver): "2.0" is not`,
		`b u3.0 threadsafe default l d.2.0 "lo 0" ""`:   "field 2 (api_ver)",
		`b u2.0 safe default l d.2.0 "lo 0" ""`:         "field 3 (thread_safety)",
		`b u2.0 threadsafe yes l d.2.0 "lo 0" ""`:       "field 4 (default)",
		`b u2.0 threadsafe default`:                     "field 5 (lib_path): it is missing",
		`b u2.0 threadsafe default l dapl "lo 0" ""`:    "field 6 (provider_ver)",
		`b u2.0 threadsafe default l d.2.0 "" ""`:       "field 7 (ia_params)",
		`b u2.0 threadsafe default l d.2.0 "lo 256" ""`: "field 7 (ia_params)",
		`b u2.0 threadsafe default l d.2.0 "lo 0`:       "field 7 (ia_params): its quote is not closed",
		`b u2.0 threadsafe default l d.2.0 "lo 0"`:      "field 8 (platform_params): it is missing",
		`b u2.0 threadsafe default l d.2.0 lo 0 ""`:     "field 9 (past the last)",
	} {
		r := registryOf(iwarp.New(iwarp.Config{}))
		problems := r.Load("/etc/dat.conf", strings.NewReader(line("a", "iwarp0 1")+bad+"\n"+line("c", "iwarp0 1")))
		testenv.Equal(t, "the number of problems in "+bad, len(problems), 1)
		testenv.Fails(t, problems[0], ErrInvalidParameter, "/etc/dat.conf:2: "+want)
		testenv.Equal(t, "the number of adapters", len(r.Adapters()), 3)
		testenv.Fails(t, r.Add(bad), unix.EINVAL, want)
	}
}

func TestAddAndRemove(t *testing.T) {
	r := registryOf(iwarp.New(iwarp.Config{}))
	testenv.Must(t, r.Add(loopbackEntry))
	testenv.Fails(t, r.Add(loopbackEntry), ErrProviderAlreadyRegistered)
	testenv.Fails(t, r.Add(line("iwarp0a", "lo 0")), unix.EEXIST)
	ia := must(r.Open("lo", IAConfig{}))
	testenv.Fails(t, r.Remove("lo"), ErrProviderInUse)
	testenv.Must(t, ia.Close(Graceful))
	testenv.Must(t, r.Remove("lo"))
	testenv.Must(t, r.Remove("iwarp0a"))
	testenv.Fails(t, r.Remove("lo"), ErrProviderNotFound, "there is none")
	testenv.Must(t, r.Add(line("iwarp0a", "127.0.0.1 0")))
	testenv.Equal(t, "the registry", listing(r), "iwarp0a iwarp0 1 [127.0.0.1]\n")
}

func TestNames(t *testing.T) {
	for value, want := range map[fmt.Stringer]string{
		ConnectionBroken: "DAT_CONNECTION_EVENT_BROKEN", SoftwareEvent: "DAT_SOFTWARE_EVENT", EVDOverflow: "DAT_ASYNC_ERROR_EVD_OVERFLOW",
		DTOSuccess: "DAT_DTO_SUCCESS", DTORemoteAccess: "DAT_DTO_ERR_REMOTE_ACCESS", RMROperationFailed: "DAT_RMR_OPERATION_FAILED",
		CompletionPending: "DAT_EP_STATE_COMPLETION_PENDING", ActiveConnectionPending: "DAT_EP_STATE_ACTIVE_CONNECTION_PENDING",
	} {
		testenv.Equal(t, "the name", value.String(), want)
	}
	for code, want := range map[Code]string{
		0x8007002e: "DAT_INVALID_STATE DAT_INVALID_STATE_EP_UNCONNECTED", 0x80020000: "DAT_CONN_QUAL_IN_USE",
		0x8fff0000: "DAT_NOT_IMPLEMENTED", 0x80060024: "DAT_INVALID_PARAMETER DAT_INVALID_ARG1",
		0x8005001a: "DAT_INVALID_HANDLE DAT_INVALID_HANDLE1", 0x80070049: "DAT_INVALID_STATE DAT_INVALID_STATE_EVD_IN_USE",
		0x80070056: "DAT_INVALID_STATE DAT_INVALID_STATE_SRQ_IN_USE", 0x800a0062: "DAT_PROVIDER_NOT_FOUND DAT_NAME_NOT_REGISTERED",
	} {
		testenv.Equal(t, "the name", code.Error(), want)
	}
	testenv.Equal(t, "the port of 0xaffab1e", Qualifier(0xaffab1e).port(), 43414)
}
