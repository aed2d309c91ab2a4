package tool

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
)

// A pairing is the two commands of a test, and the kinds of fault that have no step on each end.
type pairing struct {
	server, client           string
	notOnServer, notOnClient string
}

func pairings() map[string]pairing {
	krping := func(options, notOnServer string) pairing {
		return pairing{
			"krping server,addr=HOST,port=9999", "krping client,addr=HOST,port=9999,count=200,validate," + options,
			notOnServer, "lose_disconnect",
		}
	}
	kdapltest := func(test, args, notOnServer, notOnClient string) pairing {
		return pairing{"kdapltest -T S -D good", "kdapltest -T " + test + " -s HOST -D good -i 20 " + args, notOnServer, notOnClient}
	}
	dtest := func(args, notOnServer, notOnClient string) pairing {
		return pairing{"dtest -P good -B 20 " + args, "dtest -P good -h HOST -B 20 " + args, notOnServer, notOnClient}
	}
	const passive = "corrupt disconnect stall bad_rkey"
	return map[string]pairing{
		"ping":        krping("", ""),
		"rping":       {"rping -s -a HOST", "rping -c -a HOST -C 200 -V", "", "lose_disconnect"},
		"rlat":        krping("rlat", passive),
		"wlat":        krping("wlat", ""),
		"bw":          krping("bw", passive),
		"duplex":      krping("bw,duplex", ""),
		"transaction": kdapltest("T", "-V client RW 64 client SR 64 server RR 64 server SR 64", "", ""),
		"performance": kdapltest("P", "RR 64", passive, "corrupt"),
		"phases":      dtest("-b 64", "", ""),
		"upcalls":     dtest("-b 64 -c", "", ""),
		"pingpong":    dtest("-D -b 64", "corrupt", ""), // the server echoes, and the client checks
	}
}

func with(command string, options ...string) string {
	if strings.HasPrefix(command, KrpingName+" ") {
		return command + "," + strings.Join(options, ",")
	}
	return command + " --" + strings.Join(options, " --")
}

func TestEachFaultInEachTool(t *testing.T) {
	for _, device := range []string{"iwarp0", "roce0"} {
		t.Run(device, func(t *testing.T) { eachFaultInEachTool(t, device) })
	}
}

func eachFaultInEachTool(t *testing.T, device string) {
	var cases sync.WaitGroup // all at once, since many spend their time waiting
	defer cases.Wait()
	for _, f := range []struct {
		fault string
		errno unix.Errno
		says  string // a regular expression
	}{
		{"corrupt@3", unix.EBADMSG, "data mismatch!"},
		{"disconnect@3", unix.ECONNRESET, "the connection was cut"},
		{"stall@3", unix.ETIMEDOUT, "timeout"},
		{"bad_rkey@3", unix.EPROTO, `invalid STag|remote access error|key 0x\w+ is not valid`},
		{"reject", unix.ECONNREFUSED, "rejected"},
		{"lose_disconnect", unix.ETIMEDOUT, "disconnect event"},
		{"no_register", unix.EOPNOTSUPP, "memory registration is not implemented"},
		{"no_device", unix.ENODEV, "cannot open device"},
	} {
		kind, _, _ := strings.Cut(f.fault, "@")
		for name, p := range pairings() {
			for end, lacks := range map[string]string{"server": p.notOnServer, "client": p.notOnClient} {
				if strings.Contains(" "+lacks+" ", " "+kind+" ") {
					continue
				}
				cases.Go(func() {
					t.Run(kind+"/"+name+"/"+end, func(t *testing.T) {
						err := resultOfFault(t, device, p, end == "server", f.fault, f.errno == unix.ETIMEDOUT)
						testenv.Fails(t, err, f.errno, "[after the injected fault "+f.fault+"]")
						if !regexp.MustCompile("(?s)(" + f.says + `).*\[after the injected fault`).MatchString(err.Error()) {
							t.Errorf("%q does not name the cause: want %s", err, f.says)
						}
						testenv.Equal(t, "the errno", errno.Of(err), f.errno)
					})
				})
			}
		}
	}
}

// resultOfFault gives a fault that only a timeout ends a short one, though not so short that it comes first.
func resultOfFault(t *testing.T, device string, p pairing, onServer bool, fault string, timesOut bool) (result error) {
	if !timesOut {
		return newBenchOn(t, device).runWithFault(p, onServer, []string{"fault=" + fault})
	}
	testenv.WithGrowingLimit(t, 2*time.Second, func(limit time.Duration) error {
		result = newBenchOn(t, device).runWithFault(p, onServer, []string{"fault=" + fault, fmt.Sprint("timeout=", limit.Seconds())})
		if errors.Is(result, unix.ETIMEDOUT) && !strings.Contains(result.Error(), "injected fault") {
			return result
		}
		return nil
	})
	return result
}

// runWithFault returns the result of the end that has the fault, once the other end has ended too.
func (b *bench) runWithFault(p pairing, onServer bool, options []string) error {
	if onServer {
		p.server = with(p.server, options...)
	} else {
		p.client = with(p.client, options...)
	}
	server := b.start(p.server)
	if err := server.Wait(b.ctx, true); err != nil {
		return err
	}
	clientErr := b.run(p.client)
	for _, s := range b.sessions.All() {
		// A server that no client reached has nothing to end it.
		if result := s.Result(); result.Parent != 0 || result.Peer.IsValid() {
			<-s.Done()
		}
	}
	server.Stop(session.ErrStopRequested)
	if serverErr := b.wait(server); onServer {
		return serverErr
	}
	return clientErr
}

// The peer ends every connection when one breaks, and the others' ends must not hide the cause.
func TestABadKeyIsBlamedAmongManyConnections(t *testing.T) {
	p := pairing{server: "kdapltest -T S -D good", client: "kdapltest -T T -s HOST -D good -V -t 2 -w 3 client RW 64 server RW 64"}
	for _, device := range []string{"iwarp0", "roce0"} {
		t.Run(device, func(t *testing.T) {
			b := newBenchOn(t, device)
			for round := range 40 {
				testenv.Equal(t, "the errno", errno.Of(b.runWithFault(p, round%2 == 0, []string{"fault=bad_rkey@2"})), unix.EPROTO)
			}
		})
	}
}

func TestFaultTouchesOneSessionAlone(t *testing.T) {
	b := newBench(t)
	server := b.serve("krping server,addr=HOST,port=9999,persist")
	bystander := b.serve("krping client,addr=HOST,port=9999,validate")
	for _, fault := range []string{"corrupt", "disconnect", "bad_rkey", "stall,timeout=0.5"} {
		testenv.Contains(t, b.run("krping client,addr=HOST,port=9999,validate,fault="+fault).Error(), "injected")
	}
	before := bystander.Progress().Iterations
	testenv.Eventually(t, "another ping", func() bool { return bystander.Progress().Iterations > before })
	bystander.Stop(session.ErrStopRequested)
	testenv.Must(t, b.wait(bystander))
	testenv.Eventually(t, "the server's count", func() bool { return *server.Progress().Clients == stats.Clients{Passed: 1, Failed: 4} })
}

func TestFaultThatCannotHappenIsNoPass(t *testing.T) {
	b := newBench(t)
	for command, says := range map[string]string{
		"krping client,addr=HOST,port=1,fault=fire":            `there is no fault "fire"`,
		"krping client,addr=HOST,port=1,fault=stall@x":         "@x is not the number",
		"krping client,addr=HOST,port=1,fault=reject@1":        "belongs to no iteration",
		"krping client,addr=HOST,port=1,count=1,fault=stall@1": "after the last of count=1",
		"dtest --fault stall@-1":                               "@-1 is not the number",
	} {
		testenv.Fails(t, b.run(command), unix.EINVAL, says)
	}
	server := b.serve("krping server,addr=HOST,port=9999,fault=corrupt@5")
	testenv.Must(t, b.run("krping client,addr=HOST,port=9999,count=5"))
	testenv.Fails(t, b.wait(server), unix.EINVAL, "the fault corrupt@5 never happened")
}

func TestStandingServerWhoseFaultNeverHappenedIsNoPass(t *testing.T) {
	b := newBench(t)
	server := b.serve("krping server,addr=HOST,port=9999,persist,fault=corrupt")
	server.Stop(session.ErrStopRequested)
	testenv.Fails(t, b.wait(server), unix.EINVAL, "never happened")

	server = b.serve("kdapltest -T S -D good --fault reject")
	testenv.Must(t, b.run("kdapltest -T Q -s HOST -D good"))
	testenv.Fails(t, b.wait(server), unix.EINVAL, "never happened")
}

func TestLostDisconnectEndsAServerThatIsOwedNothing(t *testing.T) {
	for _, test := range []string{"bw", "rlat"} {
		t.Run(test, func(t *testing.T) {
			t.Parallel()
			b := newBench(t)
			server := b.serve("krping server,addr=HOST,port=9999,fault=lose_disconnect,timeout=2")
			testenv.Fails(t, b.run("krping client,addr=HOST,port=9999,fault=disconnect@1,"+test), unix.ECONNRESET)
			testenv.Fails(t, b.wait(server), unix.ETIMEDOUT, "the disconnect event never came", "injected")
		})
	}
}

func TestArgumentCannotMakeALine(t *testing.T) {
	b := newBench(t)
	for _, program := range Programs() {
		if !program.TakesOptionString {
			testenv.Fails(t, b.wait(b.host().ParseArgs(program, []string{"-D", "x\nPASSED"}, session.Self()).Start()), unix.EINVAL, "line break")
		}
	}
	testenv.Equal(t, "a forged line", strings.Contains(b.logged(), "\nPASSED"), false)
}

func TestAPingAlwaysComparesItsEcho(t *testing.T) {
	for server, client := range map[string]string{
		"krping server,addr=HOST,port=9999": "krping client,addr=HOST,port=9999,count=100,fault=corrupt@3",
		"rping -s -a HOST":                  "rping -c -a HOST -C 100 --fault corrupt@3",
	} {
		b := newBench(t)
		serving := b.serve(server)
		pinging := b.start(client)
		testenv.Fails(t, b.wait(pinging), unix.EBADMSG, "ping 3")
		testenv.Equal(t, "validate in the result", pinging.Result().Validate, true)
		testenv.Fails(t, b.wait(serving), unix.ECONNRESET)
	}
}
