package tool

import (
	"encoding/binary"
	"maps"
	"net"
	"net/netip"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/stats"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs/ibverbs"
)

const (
	server      = "kdapltest -T S -D good"
	quit        = "kdapltest -T Q -s HOST"
	shortClient = "kdapltest -T T -s HOST -i 2 client SR server SR"
)

func TestManyValidatedConnections(t *testing.T) {
	b := newBench(t)
	s := b.serve(server)
	client := b.start("kdapltest -T T -s HOST -V -t 16 -w 8 -i 10 client RW 100 3 server RW 2000 server RR 1000 2 client RR 7 client SR 1000 3 -f server SR 0 -f")
	testenv.Must(t, b.wait(client))
	const rounds = 16 * 8 * 10
	testenv.Equal(t, "the counters", client.Result().Counters, stats.Counters{
		SendBytes: rounds * (3000 + 4096), SendMsgs: rounds * 2, RecvBytes: rounds * 2 * 4096, RecvMsgs: rounds * 3,
		WriteBytes: rounds * 300, WriteMsgs: rounds, ReadBytes: rounds * 7, ReadMsgs: rounds,
	})
	testenv.Contains(t, b.logged(), "----- Stats ---- : 16 threads, 8 EPs",
		"Total Send       :       9.08 MB", "Total Recv       :      10.49 MB", "Total RDMA Read  :       2.57 MB", "Total RDMA Write :       2.94 MB")
	testenv.Must(t, b.run(quit))
	testenv.Must(t, b.wait(s))
	testenv.Equal(t, "the server's iterations", s.Result().Iterations, 10)
}

func TestPortIsFreeAfterAQuit(t *testing.T) {
	b := newBench(t)
	for range 100 {
		b.serve(server)
		testenv.Must(t, b.run(quit))
	}
}

func TestMemoryStaysFlat(t *testing.T) {
	testenv.NeedExactAllocations(t)
	b := newBench(t)
	b.serve(server)
	client := b.start("kdapltest -T T -s HOST -i 100000 client SR 256 server SR 256")
	allocated := func(iterations uint64) uint64 {
		testenv.Eventually(t, "the iterations", func() bool { return client.Progress().Iterations >= iterations })
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		return memory.Mallocs
	}
	early := allocated(1000)
	testenv.Must(t, b.wait(client))
	// Timers, parked waits and the report make some, but far from one in each iteration.
	if made := allocated(100_000) - early; made > 50_000 {
		t.Errorf("99,000 iterations made %d allocations", made)
	}
}

func TestValidationFailsBothEnds(t *testing.T) {
	for _, ops := range []string{"client RW 77 client SR", "client SR 77"} {
		t.Run(ops, func(t *testing.T) {
			b := newBench(t)
			b.bad.corrupts, b.bad.flips = 77, 50
			s := b.serve(server)
			testenv.Fails(t, b.run("kdapltest -T T -D bad0a -s HOST -V "+ops+" server SR"), unix.ECONNRESET)
			testenv.Must(t, b.run(quit))
			testenv.Fails(t, b.wait(s), unix.EBADMSG, "1 of 2 clients failed", "data mismatch! iteration 0, OP 0", "offset 50 of 77: expected 01 01", "got 41 01")
			testenv.Contains(t, b.logged(), "Test[f231]: Validation Error :: 0\nTest[f231]: Expected 1 Got 41\n")
		})
	}
}

// say connects as no real client would, sends the messages, and returns the server's answer.
func (b *bench) say(scope *dapl.Scope, messages ...[]byte) []byte {
	run := &dapl.Run{}
	ia, err := b.adapters.Open("good", kdapl.IAConfig{})
	testenv.Must(b, err)
	scope.Add(func() error { return ia.Close(kdapl.Graceful) })
	pz, _ := scope.CreatePZ(ia)
	link, _ := scope.CreateLink(ia, pz, nil, dapl.Block)
	buffer, _ := scope.CreateBuffer(pz, 3*8192, kdapl.AllPrivileges)
	testenv.Must(b, link.PostEarly(buffer.Segments(2*8192, 8192, 1)))
	w := run.Watch(b.ctx, scope)
	_, err = run.Connect(w, link, kdapl.ConnectParams{Addr: b.addr, Qualifier: 62000}, nil)
	testenv.Must(b, err)
	for i, message := range messages {
		testenv.Must(b, link.Send(w, buffer.Segments(i*8192, copy(buffer.Bytes[i*8192:], message), 1)))
	}
	if len(messages) == 0 {
		return nil
	}
	event, err := w.Next(link.Receives)
	testenv.Must(b, err)
	return buffer.Bytes[2*8192:][:event.Length]
}

func message(words map[int]uint32) []byte {
	m := make([]byte, 8192)
	for offset, word := range words {
		binary.LittleEndian.PutUint32(m[offset:], word)
	}
	return m
}

func TestServerOutlivesBadClients(t *testing.T) {
	b := newBench(t)
	s := b.serve(server)
	var silent dapl.Scope
	b.say(&silent)
	var first dapl.Scope // whose errno the server's verdict is to have
	b.say(&first, []byte("first"))
	testenv.Must(t, first.Free())
	testenv.Eventually(t, "the first failure", func() bool { return s.Progress().Clients.Failed == 1 })

	info := func(kind uint32) []byte { return message(map[int]uint32{0: 6, 4: 1, 8: kind}) }
	transaction := func(changes map[int]uint32) [][]byte {
		words := map[int]uint32{264: 1, 268: 1, 272: 1, 564: 2, 572: 2, 576: 1, 588: 1, 592: 2, 596: 1}
		maps.Copy(words, changes)
		return [][]byte{info(1), message(words)}
	}
	bad := map[string][][]byte{
		"sent 5 bytes where 8192 were due":  {[]byte("hello")},
		"the client version 5":              {message(map[int]uint32{0: 5})},
		"no test number 3":                  {info(3), message(nil)},
		"at least one iteration":            transaction(map[int]uint32{264: 0}),
		"over the limit of 512 connections": transaction(map[int]uint32{268: 1 << 16, 272: 1 << 16}),
		"OPs is over the limit of 100":      transaction(map[int]uint32{564: 101}),
		"segments over the limit of 32":     transaction(map[int]uint32{576: 1 << 31}),
		"length over the limit of 256 MiB":  transaction(map[int]uint32{576: 2, 580: 1 << 31}),
		"over the limit of 1024 MiB":        transaction(map[int]uint32{268: 5, 580: 256 << 20}),
		"a known type":                      transaction(map[int]uint32{572: 3}),
		"must end with server SR":           transaction(map[int]uint32{288: 1}),
		"and not SR":                        {info(2), message(map[int]uint32{532: 1, 540: 2, 548: 1})},
	}
	for want, messages := range bad {
		var scope dapl.Scope
		testenv.Contains(t, string(b.say(&scope, messages...)), want)
		testenv.Must(t, scope.Free())
	}
	testenv.Contains(t, b.logged(), "DT_cs_Server: DAPLTEST VERSION MISMATCH: Server 6, Client 5")
	testenv.Must(t, b.run(shortClient))
	testenv.Must(t, silent.Free())
	testenv.Must(t, b.run(quit))
	testenv.Fails(t, b.wait(s), unix.EPROTO, "14 of 16 clients failed", "sent 5 bytes")
}

func TestClientThatNeverComesLeavesNoListener(t *testing.T) {
	b := newBench(t)
	s := b.serve(server + " --timeout 2")
	taken, err := net.Listen("tcp", netip.AddrPortFrom(b.addr, 62003).String())
	testenv.Must(t, err)
	testenv.CloseLater(t, taken)
	var scope dapl.Scope
	answer := b.say(&scope, message(map[int]uint32{0: 6, 4: 1, 8: 1}),
		message(map[int]uint32{264: 1, 268: 2, 272: 2, 564: 2, 572: 2, 576: 1, 588: 1, 592: 2, 596: 1}))
	testenv.Equal(t, "the first port", binary.LittleEndian.Uint32(answer[8:]), 62004)
	testenv.Must(t, scope.Free())
	testenv.Fails(t, b.wait(b.sessions.ByID(s.ID()+1)), unix.ETIMEDOUT, "making the data connection at port 6200")
	testenv.Equal(t, "dat/objects", string(b.adapters.Objects()), "good device=iwarp0 pz=1 evd=2 ep=0 psp=1 rsp=0 cr=0 lmr=0 rmr=0 srq=0\n")
}

func TestLimitsAndCasesTellTheTruth(t *testing.T) {
	b := newBench(t)
	b.bad.maxPDs = 7
	testenv.Must(t, b.run("kdapltest -T L -D bad0a -w 3 limit_pz"))
	testenv.Contains(t, b.logged(), "LimitTest: dat_pz_create #8 fails: DAT_INSUFFICIENT_RESOURCES\nLimitTest: PZs created: 7\n")
	testenv.Fails(t, b.run("kdapltest -T L -D bad0a limit_ep"), unix.ENOMEM, "limit_ep: adapter bad0a cannot create a PZ")
	testenv.Fails(t, b.run("kdapltest -T F -D bad0a -f mem case2 case4"), unix.ENOMEM, "mem case 2")
	testenv.Contains(t, b.logged(), "case: 2", "Result: FAIL", "case: 4", "Result: PASS")

	// With this name in the registry, an open that must be refused is not.
	testenv.Must(t, b.adapters.Add(`good? u2.0 threadsafe default - dapl.2.0 "iwarp0 1" ""`))
	testenv.Fails(t, b.run("kdapltest -T F -D good -f hwconn"), unix.EPROTO, "hwconn case 1: assertion: the call must give DAT_PROVIDER_NOT_FOUND, and gave: DAT_SUCCESS")
	testenv.Fails(t, b.run("kdapltest -T F -D good -f queryinfo case1"), unix.EOPNOTSUPP, "kDAPL has no CNOs")
}

func TestDefaultAdapterNeverHidesANIC(t *testing.T) {
	b := newBench(t, ibverbs.Entry{Name: "nic0", Err: errno.New(unix.EACCES, "its files are closed")})
	testenv.Fails(t, b.run("kdapltest -T S"), unix.ENODEV, "the adapter iwarp0a")
	testenv.Fails(t, b.run("kdapltest -T S -D nic0a"), unix.ENODEV, "cannot open adapter nic0a: its files are closed")
	testenv.Equal(t, "the errno", errno.Of(b.run("dtest -P nic0a")), unix.ENODEV)
	b.serve(server)
	testenv.Must(t, b.run(shortClient+" --name local"))
	testenv.Equal(t, "the adapter for loopback", b.sessions.ByName(session.Self(), "local").Result().Adapter, "iwarp0a")
}
