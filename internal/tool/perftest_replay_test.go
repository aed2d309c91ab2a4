package tool

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// sideItems returns what the client and the server said on the side channel of a capture.
func sideItems(t *testing.T, name string) (items [2][][]byte) {
	const sendOnly, bthLen, icrcLen = 4, 12, 4
	var lastPSN [2][]byte
	reader := must(pcapgo.NewReader(bytes.NewReader(must(os.ReadFile("testdata/perftest-" + name + ".pcap")))))
	for data, _, err := reader.ReadPacketData(); !errors.Is(err, io.EOF); data, _, err = reader.ReadPacketData() {
		testenv.Must(t, err)
		frame := gopacket.NewPacket(data, layers.LayerTypeEthernet, gopacket.Default)
		item, from := frame.TransportLayer().LayerPayload(), 0
		if frame.NetworkLayer().NetworkFlow().Src().String() == "192.0.2.2" {
			from = 1
		}
		if frame.TransportLayer().LayerType() == layers.LayerTypeUDP {
			if item[0] != sendOnly || bytes.Equal(item[9:bthLen], lastPSN[from]) { // or is sent again
				continue
			}
			lastPSN[from] = item[9:bthLen]
			item = item[bthLen : len(item)-icrcLen-int(item[1]>>4&3)]
		}
		if len(item) > 0 && string(item) != "done\x00" {
			items[from] = append(items[from], item)
		}
	}
	return items
}

// A replay stands in for one end of a capture. It says what that end did, but with the keys of a QP of its own.
type replay struct {
	*bench
	dials, byCM, immediate bool
	device                 verbs.Device
	pd                     verbs.PD
	mr                     verbs.MR
	memory                 []byte
	qp                     verbs.QP
	cq                     verbs.CQ
	own, theirs            wire.Keys
	listener               verbs.Listener
	send                   func([]byte)
	receive                func(length int) []byte
}

const replayPort = 18515

func (r *replay) newQP() (verbs.QP, verbs.CQ) {
	cq := must(r.device.CreateCQ(32))
	qp := must(r.device.CreateQP(verbs.QPConfig{PD: r.pd, SendCQ: cq, RecvCQ: cq, SendDepth: 8, RecvDepth: 8}))
	testenv.CloseLater(r, qp)
	return qp, cq
}

func (r *replay) connect(qp verbs.QP) {
	if r.dials {
		must(qp.Connect(r.ctx, verbs.Route{Source: r.addr, Remote: netip.AddrPortFrom(r.addr, replayPort)}, verbs.ConnParams{}))
	} else {
		must(must(r.listener.Next(r.ctx)).Accept(r.ctx, qp, verbs.ConnParams{}))
	}
}

// meetByCM keeps one receive posted, as perftest does.
func (r *replay) meetByCM() {
	qp, cq := r.newQP()
	inbox, outbox := r.memory[4096:][:512], r.memory[4608:]
	post := func() {
		must(qp.PostRecv([]verbs.RecvRequest{{Local: []verbs.SGE{{Bytes: inbox, Key: r.mr.LocalKey()}}}}))
	}
	post()
	r.connect(qp)
	r.send = func(item []byte) {
		must(qp.PostSend([]verbs.SendRequest{{Op: verbs.OpSend, Flags: verbs.Unsignaled, Local: []verbs.SGE{{Bytes: outbox[:copy(outbox, item)], Key: r.mr.LocalKey()}}}}))
	}
	r.receive = func(int) []byte {
		var done [1]verbs.Completion
		must(cq.Wait(r.ctx, done[:]))
		defer post()
		return bytes.Clone(inbox[:done[0].Length])
	}
}

func (r *replay) useTCP(conn net.Conn) {
	testenv.CloseLater(r, conn)
	r.send = func(item []byte) { must(conn.Write(item)) }
	r.receive = func(length int) []byte {
		item := make([]byte, length)
		must(io.ReadFull(conn, item))
		return item
	}
}

// meet starts krpingd's end.
func (r *replay) meet(command string) (s *session.Session) {
	at := netip.AddrPortFrom(r.addr, replayPort)
	switch {
	case r.dials:
		s = r.serve(command + " --source_ip HOST")
		if !r.byCM {
			r.useTCP(must(net.Dial("tcp", at.String())))
		}
	case r.byCM:
		r.listener = must(r.device.Listen(at))
		testenv.CloseLater(r, r.listener)
		s = r.start(command + " HOST")
	default:
		listener := must(net.Listen("tcp", at.String()))
		testenv.CloseLater(r, listener)
		s = r.start(command + " HOST")
		r.useTCP(must(listener.Accept()))
	}
	if r.byCM {
		r.meetByCM()
	}
	return s
}

// play holds each of krpingd's items to the one that the real end sent.
func (r *replay) play(script, expected [][]byte) {
	keys := 0
	for i, item := range script {
		isKeys := len(item) == wire.TextWithGIDLen || len(item) == wire.BinaryLen(wire.Own)
		if isKeys && r.byCM {
			item = r.own.Binary(wire.Own)
		} else if isKeys {
			item = r.own.Text()
		}
		if r.dials {
			r.send(item)
		}
		got := r.receive(len(expected[i]))
		testenv.Equal(r, fmt.Sprint("the length of item ", i), len(got), len(expected[i]))
		if len(got) == wire.ParametersLen {
			testenv.Equal(r, "the parameters", hex.EncodeToString(got[:80]), hex.EncodeToString(expected[i][:80]))
		}
		if isKeys {
			keys++
			r.takeKeys(got, keys)
		}
		if !r.dials {
			r.send(item)
		}
		if isKeys && keys == 1 && r.byCM {
			r.connect(r.qp)
		}
		for n := 0; isKeys && keys == 4 && r.immediate && r.dials && n < 5; n++ {
			must(r.qp.PostSend([]verbs.SendRequest{{
				Op: verbs.OpWriteImmediate, Local: []verbs.SGE{{Bytes: r.memory[:100], Key: r.mr.LocalKey()}}, Remote: verbs.Remote{Addr: r.theirs.Addr, Key: verbs.Key(r.theirs.RKey)},
			}}))
		}
	}
}

func (r *replay) takeKeys(item []byte, count int) {
	if r.byCM {
		must(wire.ParseBinary(item, wire.Own))
		return
	}
	r.theirs = must(wire.ParseText(item))
	if count == 1 {
		must(r.qp.ConnectTo(verbs.QPAddress{QPN: r.theirs.QPN, PSN: r.theirs.PSN, GID: r.theirs.GID}, verbs.ConnParams{MTU: 1024}))
	}
}

func TestPerftestCapturesReplay(t *testing.T) {
	for name, flags := range map[string]string{
		"write-bw": "", "6.28-6.29": "", "6.29-6.06": "", "6.29": "", "6.29-cm": " -R", "6.29-immediate": " --write_with_imm",
	} {
		for end, role := range []string{"client", "server"} {
			if name == "6.29-6.06" && role == "server" { // a 6.29 would send parameters to krpingd, as it did not to 6.06
				continue
			}
			t.Run(name+"/"+role, func(t *testing.T) {
				r := &replay{bench: newBenchOn(t, "roce0"), dials: end == 0, byCM: flags == " -R", immediate: flags == " --write_with_imm", memory: make([]byte, 8192)}
				r.device = must(r.adapters.Set.Named("roce0"))
				r.pd = must(r.device.CreatePD())
				r.mr = must(r.pd.Register(r.memory, verbs.LocalWrite|verbs.RemoteWrite))
				r.qp, r.cq = r.newQP()
				must(r.qp.PostRecv(make([]verbs.RecvRequest, 5)))
				r.own = wire.Keys{Reads: 1, Addr: r.mr.Remote().Addr, RKey: uint32(r.mr.Remote().Key)}
				if !r.byCM {
					own := must(r.qp.Prepare(verbs.LocalPath{Port: 1, GID: verbs.GID{Addr: r.addr}}))
					r.own.QPN, r.own.PSN, r.own.GID = own.QPN, own.PSN, own.GID
				}
				items := sideItems(t, name)
				s := r.meet("perftest write_bw -F -n 5 -s 100" + flags)
				r.play(items[end], items[1-end])
				testenv.Must(t, r.wait(s))
				testenv.Equal(t, "the iterations", s.Result().Iterations, 5)
				testenv.Contains(t, r.logged(), " Mtu             : ", "\n 100        5 ")
			})
		}
	}
}
