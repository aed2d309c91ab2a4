package perftest

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/perftest/wire"
	"github.com/krpingd/krpingd/verbs"
)

// A peer is what the other end has told of itself.
type peer struct {
	version wire.Version
	// extras is nil unless it is krpingd.
	extras *wire.Extras
}

func (p peer) isKrpingd() bool { return p.extras != nil }

// negotiate is the start of the side channel, up to the first keys.
func (t *test) negotiate() (err error) {
	item, err := t.exchange(wire.Own.Encode(), func(start []byte) int {
		if !wire.MayStartVersion(start) {
			return min(len(start), wire.VersionLen)
		}
		return wire.VersionLen
	})
	if err == nil {
		t.peer.version, err = wire.ParseVersion(item)
	}
	if err != nil {
		return harness.During("exchanging versions", err)
	}
	const cacheLine = 64
	t.page, t.cacheLine = os.Getpagesize(), cacheLine
	for _, size := range []*int{&t.page, &t.cacheLine} {
		theirs, err := exchangeParsed(t, wire.EncodeSize(*size), wire.ParseSize)
		if err != nil {
			return harness.During("exchanging sizes", err)
		}
		*size = max(*size, theirs)
	}
	if t.pathMTU, err = exchangeParsed(t, wire.EncodeMTU(t.largestMTU()), wire.ParseMTU); err != nil {
		return harness.During("exchanging MTUs", err)
	}
	t.pathMTU = min(t.pathMTU, t.largestMTU())
	tooLarge := t.fitToDevice()
	if t.peer.version >= wire.WithParameters {
		if err := t.compareParameters(); err != nil {
			return cmp.Or(tooLarge, err)
		}
	}
	switch {
	case t.validates && !t.peer.isKrpingd():
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do --validate: the peer is perftest %v, and not krpingd", t.peer.version)
	case t.immediate && t.verb == writeVerb && t.peer.version < wire.WithImmediate:
		return errno.Errorf(unix.EOPNOTSUPP, "cannot do --write_with_imm: the peer is perftest %v, which lacks it", t.peer.version)
	case t.datagrams && t.sends() && t.leastBandwidth+t.leastRate > 0 && !t.swapsReceipts():
		return errno.New(unix.EOPNOTSUPP,
			"cannot do -w or -y at the sender of datagrams: the peer does not say how many arrive, so give them to the receiver")
	}
	return tooLarge
}

func exchangeParsed[T any](t *test, own []byte, parse func([]byte) (T, error)) (theirs T, err error) {
	item, err := t.exchange(own, exactly(len(own)))
	if err != nil {
		return theirs, err
	}
	return parse(item)
}

// fitToDevice settles what the command has left open.
func (t *test) fitToDevice() error {
	t.reads = min(cmp.Or(t.reads, t.info.Limits.Reads), t.info.Limits.Reads)
	if t.isSoftware() { // As on Soft-RoCE, a service level changes nothing.
		t.serviceLevel = 0
	}
	if !t.hasResponses() {
		t.reads = 1
	}
	// A datagram that finds no receive is lost, and a NIC uses the usual 512 up in a moment.
	const datagramDepth = 4096
	if t.datagrams && !t.isLatency && !t.given["-r"] && !t.isSoftware() {
		t.rxDepth = datagramDepth
	}
	t.rxDepth = min(t.rxDepth, t.info.Limits.QueueDepth)
	if t.iterations > 0 && t.isLatency {
		t.rxDepth = min(t.rxDepth, t.iterations+1)
	} else if t.iterations > 0 {
		t.rxDepth = min(t.rxDepth, t.iterations)
	}
	if t.datagrams && t.size > t.pathMTU {
		if t.given["-s"] && !t.allSizes {
			return errno.Errorf(unix.EOPNOTSUPP, "cannot do -s %d: a datagram has at most the MTU of %d", t.size, t.pathMTU)
		}
		t.size = t.pathMTU
		t.update(func(p *session.Progress) { p.Size = t.size })
	}
	if t.validates {
		t.rxDepth = min(t.rxDepth, max(checkedReceiveBytes/t.size/t.qps, leastCreditDepth))
	}
	return nil
}

func one(is bool) uint32 {
	if is {
		return 1
	}
	return 0
}

func (t *test) parameters() wire.Parameters {
	test := wire.Test{
		Verb: map[verb]uint32{sendVerb: wire.Send + one(t.immediate), writeVerb: wire.Write + one(t.immediate),
			readVerb: wire.Read, atomicVerb: wire.Atomic}[t.verb],
		Method:      wire.AllSizes*one(t.allSizes) + wire.Endless*one(t.endless),
		Connection:  wire.UD * one(t.datagrams),
		IsBandwidth: one(!t.isLatency), FetchesAndAdds: one(t.opcode() == verbs.OpFetchAdd), IsTimed: one(t.seconds > 0), ShowsMiB: one(!t.gigabits),
		Size: uint64(t.size), Iterations: uint64(t.announcedIterations), QPs: uint32(t.qps), Seconds: uint32(cmp.Or(t.seconds, 5)),
		UsesCM: one(t.sideByCM),
	}
	return wire.Parameters{Test: test, MaxReads: uint32(t.info.Limits.Reads), Extras: &wire.Extras{
		IsClient: t.isClient(), IsDuplex: t.duplex, Validates: t.validates, ConnectsByCM: t.byCM,
		RxDepth: uint32(t.rxDepth), DatagramWindow: uint32(t.datagramWindow()), ID: t.id, GivesReceipts: true,
	}}
}

func (t *test) compareParameters() error {
	t.id = rand.Uint64()
	own := t.parameters()
	theirs, err := exchangeParsed(t, own.Encode(), wire.ParseParameters)
	if err != nil {
		return harness.During("exchanging parameters", err)
	}
	t.peer.extras = theirs.Extras
	if t.peer.isKrpingd() {
		t.side.useFrames()
	} else {
		own.Extras = nil
	}
	t.reads = min(t.reads, max(int(theirs.MaxReads), 1))
	if differences := differences(own, theirs); len(differences) > 0 {
		return errno.New(unix.EPROTO, "the ends must have the same flags: "+strings.Join(differences, "; "))
	}
	return nil
}

// differences words each in the flags that make it. Both have extras, or neither.
func differences(own, theirs wire.Parameters) (all []string) {
	value := func(name string, here, there string) {
		if here != there {
			all = append(all, fmt.Sprintf("%s is %s here, and %s at the peer", name, here, there))
		}
	}
	number := func(name string, here, there uint64) { value(name, fmt.Sprint(here), fmt.Sprint(there)) }
	toggle := func(name string, here, there bool) {
		if here != there {
			all = append(all, map[bool]string{true: "only this end has ", false: "only the peer has "}[here]+name)
		}
	}
	value("the test", testOf(own.Test), testOf(theirs.Test))
	if len(all) > 0 {
		return all // and the defaults differ with it
	}
	toggle("--write_with_imm", own.Verb == wire.WriteImmediate, theirs.Verb == wire.WriteImmediate)
	toggle("--send_with_imm", own.Verb == wire.SendImmediate, theirs.Verb == wire.SendImmediate)
	toggle("-a", own.Method == wire.AllSizes, theirs.Method == wire.AllSizes)
	toggle("--run_infinitely", own.Method == wire.Endless, theirs.Method == wire.Endless)
	value("-c", connectionOf(own.Test), connectionOf(theirs.Test))
	toggle("-A CMP_AND_SWAP", own.FetchesAndAdds == 0, theirs.FetchesAndAdds == 0)
	if own.Method == theirs.Method {
		number("-s", own.Size, theirs.Size)
		toggle("-D", own.IsTimed != 0, theirs.IsTimed != 0)
	}
	if own.IsTimed != 0 && theirs.IsTimed != 0 {
		number("-D", uint64(own.Seconds), uint64(theirs.Seconds))
	} else if own.IsTimed == theirs.IsTimed {
		number("-n", own.Iterations, theirs.Iterations)
	}
	number("-q", uint64(own.QPs), uint64(theirs.QPs))
	toggle("--report_gbits", own.ShowsMiB == 0, theirs.ShowsMiB == 0)
	toggle("encryption, a vendor's feature or --data_validation", false, theirs.Encrypts != 0 || slices.Max(theirs.Special[:]) != 0)
	if here, there := own.Extras, theirs.Extras; there != nil {
		toggle("-b", here.IsDuplex, there.IsDuplex)
		toggle("--validate", here.Validates, there.Validates)
		toggle("-R", here.ConnectsByCM, there.ConnectsByCM)
		if here.IsClient == there.IsClient {
			all = append(all, "only one end has --reversed")
		}
	}
	return all
}

func testOf(t wire.Test) string {
	name := map[uint32]verb{
		wire.Send: sendVerb, wire.SendImmediate: sendVerb, wire.Write: writeVerb, wire.WriteImmediate: writeVerb,
		wire.Read: readVerb, wire.Atomic: atomicVerb,
	}[t.Verb]
	if name == "" {
		return "of another kind"
	}
	return string(name) + map[bool]string{true: "_bw", false: "_lat"}[t.IsBandwidth != 0]
}

func connectionOf(t wire.Test) string {
	return cmp.Or(map[uint32]string{wire.RC: "RC", wire.UD: "UD"}[t.Connection], "neither RC nor UD")
}
