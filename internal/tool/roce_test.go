package tool

import (
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

// passOnRoCE also checks that the link lost nothing. A busy machine may still make a timer run out.
func (b *bench) passOnRoCE(sessions ...*session.Session) {
	b.Helper()
	for _, s := range sessions {
		testenv.Must(b, b.wait(s))
		result := s.Result()
		testenv.Equal(b, "the device", result.Device, "roce0")
		testenv.Equal(b, "having counted packets", result.Transport.Sent > 0 && result.Transport.Received > 0, true)
		testenv.Equal(b, "the packets that came after a gap", result.Transport.OutOfSequence, 0)
		testenv.Equal(b, "the NAKs", result.Transport.NAKsSent, verbs.NAKCounters{})
	}
}

func TestEveryTestOnRoCE(t *testing.T) {
	tests := pairings()
	for options := range strings.FieldsSeq(`size=1 size=4097,server_inv,read_inv size=3M,mem_mode=mw mem_mode=dma,poll
		mem_mode=mr,local_dma_lkey fr rlat,size=1M wlat,size=9k bw,size=1M bw,duplex,size=100k,txdepth=3`) {
		tests[options] = pairing{server: "krping server,addr=HOST,port=9", client: "krping client,addr=HOST,port=9,count=10,validate," + options}
	}
	for _, args := range []string{"-u -b 100000", "-w", "-p -b 100000", "-S 20 -b 100000", "-W -b 16"} {
		tests["dtest "+args] = pairing{server: "dtest -P good -B 9 " + args, client: "dtest -P good -h HOST -B 9 " + args}
	}
	tests["many"] = pairing{server: server, client: "kdapltest -T T -s HOST -V -t 8 -w 8 -i 3 client RW 70000 3 server RR 70000 2 client SR 9000 server SR"}
	tests["writes"] = pairing{server: server, client: "kdapltest -T P -s HOST -i 200 RW 65536"}
	for name, p := range tests {
		t.Run(name, func(t *testing.T) {
			b := newBenchOn(t, "roce0")
			client := strings.Replace(p.client, "-s HOST", "-s HOST -D good", 1)
			s := b.serve(p.server)
			b.passOnRoCE(b.start(client))
			if p.server == server {
				testenv.Must(t, b.run(quit+" -D good"))
			}
			b.passOnRoCE(s)
		})
	}
	for _, test := range []string{"L -m 50", "F -f hwconn", "F -f endpoint", "F -f pz", "F -f mem", "F -f connmgt", "F -f queryinfo"} {
		testenv.Must(t, newBenchOn(t, "roce0").run("kdapltest -T "+test+" -D good"))
	}
}

func TestManyStreamsStayWithinOneSocketsBuffer(t *testing.T) {
	b := newBenchOn(t, "roce0")
	s := b.serve("krping server,addr=HOST,port=9,persist")
	count := "count=8,"
	if testenv.Race() { // which makes each packet many times dearer
		count = "count=2,"
	}
	var clients []*session.Session
	for i := range 60 {
		clients = append(clients, b.start("krping client,addr=HOST,port=9,size=512k,"+count+[]string{"bw", "rlat", "bw,duplex"}[i%3]))
	}
	b.passOnRoCE(clients...)
	testenv.Eventually(t, "the server's count", func() bool { return s.Progress().Clients.Passed == len(clients) })
	s.Stop(session.ErrStopRequested)
	b.passOnRoCE(s)
	testenv.Contains(t, string(host.Listing(b.adapters.Set)), "roce0 ", "icrc:0,overflow:0")
}
