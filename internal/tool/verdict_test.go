package tool

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
)

func (b *bench) stop(s *session.Session) session.State {
	s.Stop(session.ErrStopRequested)
	<-s.Done()
	return s.Result().State
}

// A script stops a server as soon as its client has ended, which may be before the server has seen that.
func TestAStopComesAfterWhatHasArrived(t *testing.T) {
	for _, device := range []string{"iwarp0", "roce0"} {
		for name, c := range map[string]struct{ server, client, fault string }{
			"krping":      {"krping server,addr=HOST,port=9999,persist", "krping client,addr=HOST,port=9999,count=9,validate", "corrupt@5"},
			"rping":       {"rping -s -P -a HOST", "rping -c -a HOST -C 9 -V", "corrupt@5"},
			"transaction": {server, "kdapltest -T T -s HOST -D good -i 9 -w 2 -V client RW 64 server RW 64", "corrupt@5"},
			"performance": {server, "kdapltest -T P -s HOST -D good -i 9 RR 64", "disconnect@5"},
			"dtest":       {"dtest -P good -D -b 64 -B 9", "dtest -P good -h HOST -D -b 64 -B 9", "corrupt@5"},
		} {
			t.Run(device+"/"+name, func(t *testing.T) {
				b := newBenchOn(t, device)
				for range 20 {
					s := b.serve(c.server)
					testenv.Must(t, b.run(c.client))
					testenv.Equal(t, "the verdict after a good client", b.stop(s), session.Passed)
					s = b.serve(c.server)
					testenv.Equal(t, "the bad client's passing", b.run(with(c.client, "fault="+c.fault)) == nil, false)
					testenv.Equal(t, "the verdict after a bad client", b.stop(s), session.Failed)
				}
			})
		}
	}
}

func TestAStopAfterAQuitIsAPass(t *testing.T) {
	b := newBench(t)
	for range 50 {
		s := b.serve(server)
		testenv.Must(t, b.run(quit))
		testenv.Equal(t, "the verdict", b.stop(s), session.Passed)
	}
}

func TestADAPLServerThatCutsAClientShortIsStopped(t *testing.T) {
	for _, test := range []string{"T -i 2000000000 client SR server SR", "P -i 2000000000 RR"} {
		b := newBench(t)
		s := b.serve(server)
		kind, rest, _ := strings.Cut(test, " ")
		client := b.start("kdapltest -T " + kind + " -s HOST " + rest)
		testenv.Eventually(t, "an iteration", func() bool { return client.Progress().Iterations > 0 })
		testenv.Equal(t, "the verdict", b.stop(s), session.Stopped)
		testenv.Fails(t, s.Err(), unix.ECANCELED, "1 of 1 clients cut short")
		testenv.Equal(t, "the client's passing", b.wait(client) == nil, false)
	}
}
