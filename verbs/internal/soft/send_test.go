package soft

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestACheckedSourceCoversOnlyItsRegion(t *testing.T) {
	for name, c := range map[string]struct {
		from, to int
		isClosed bool
		refusal  string
	}{
		"Within": {from: 100, to: 200},
		"Before": {from: 99, to: 108, refusal: "does not cover"},
		"Beyond": {from: 192, to: 201, refusal: "does not cover"},
		"Closed": {from: 150, to: 158, isClosed: true, refusal: "is not valid"},
	} {
		t.Run(name, func(t *testing.T) {
			device, memory := new(Device), make([]byte, 300)
			pd, err := device.CreatePD()
			testenv.Must(t, err)
			cq, err := device.CreateCQ(2)
			testenv.Must(t, err)
			mr, err := pd.Register(memory[100:200], 0)
			testenv.Must(t, err)
			q, err := device.NewQP(verbs.QPConfig{PD: pd, SendCQ: cq, RecvCQ: cq, SendDepth: 1}, 0)
			testenv.Must(t, err)
			q.Establish(1)
			send := func(from, to int) error {
				_, err := q.Enqueue([]verbs.SendRequest{{Op: verbs.OpSend, Local: []verbs.SGE{{Bytes: memory[from:to], Key: mr.LocalKey()}}}})
				testenv.Must(t, err)
				work, err := q.StartNext()
				if err == nil {
					work.Finish()
					q.Retire()
				}
				return err
			}

			testenv.Must(t, send(150, 158))
			if c.isClosed {
				testenv.Must(t, mr.Close())
			}
			if err := send(c.from, c.to); c.refusal == "" {
				testenv.Must(t, err)
			} else {
				testenv.Fails(t, err, unix.EPROTO, c.refusal)
			}
		})
	}
}
