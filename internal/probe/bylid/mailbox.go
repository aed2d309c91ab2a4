package bylid

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/verbs"
)

type kind uint8

const (
	request kind = iota + 1
	accept
	reject
	disconnect
)

// maxPrivateData is what InfiniBand's own connection manager allows in a reply.
const maxPrivateData = 196

// A message is one datagram. It fits the smallest MTU.
type message struct {
	Kind              kind
	IRD, ORD, DataLen uint8
	MTU, LID          uint16
	// ID is chosen by the client, and names the connection in every message.
	ID  uint64
	GID [16]byte
	// MailboxQPN and QKey are where the answer to a request goes. QPN and PSN are those of the sender's reliable QP.
	MailboxQPN, QKey, QPN, PSN uint32
	Data                       [maxPrivateData]byte
}

func (m *message) setData(data []byte) { m.DataLen = uint8(copy(m.Data[:], data)) }
func (m *message) data() []byte        { return m.Data[:min(m.DataLen, maxPrivateData)] }

func (m *message) qp() verbs.QPAddress {
	return verbs.QPAddress{QPN: m.QPN, PSN: m.PSN, LID: m.LID, GID: netip.AddrFrom16(m.GID)}
}

func (m *message) mailbox() verbs.QPAddress {
	return verbs.QPAddress{QPN: m.MailboxQPN, QKey: m.QKey, LID: m.LID, GID: netip.AddrFrom16(m.GID)}
}

const (
	smallestMTU = 256
	slotSize    = verbs.GRHLen + smallestMTU
	// sendLimit is for a port that has stopped sending. A datagram waits for no answer.
	sendLimit = time.Second
)

// A mailbox is a datagram QP. Anybody can send to it, and it sends to one peer.
type mailbox struct {
	addr           verbs.QPAddress
	scope          harness.Scope
	qp             verbs.QP
	sends, arrived verbs.CQ
	// memory has a slot for each receive, and then the slot for sending, which sending guards.
	memory  []byte
	key     verbs.Key
	sending sync.Mutex
}

// openMailbox makes room for depth messages.
func openMailbox(device verbs.Device, local verbs.LocalPath, depth int) (*mailbox, error) {
	b := new(mailbox)
	if err := b.open(device, local, depth); err != nil {
		b.close()
		return nil, fmt.Errorf("cannot make a datagram QP on %s: %w", device.Info().Name, err)
	}
	return b, nil
}

func (b *mailbox) open(device verbs.Device, local verbs.LocalPath, depth int) error {
	d, err := harness.OpenDatagrams(&b.scope, device, (depth+1)*slotSize, depth)
	if err != nil {
		return err
	}
	b.memory, b.key, b.sends, b.arrived = d.Memory, d.Key, d.Sends, d.Arrived
	local.QKey = 1 + rand.N[uint32](1<<31-1) // A key with the top bit set needs privilege.
	b.qp, b.addr, err = d.NewQP(local, depth)
	for slot := 0; slot < depth && err == nil; slot++ {
		err = b.postReceive(slot)
	}
	return err
}

func (b *mailbox) slot(index int) []byte { return b.memory[index*slotSize:][:slotSize] }

func (b *mailbox) postReceive(slot int) error {
	_, err := b.qp.PostRecv([]verbs.RecvRequest{{ID: uint64(slot), Local: []verbs.SGE{{Bytes: b.slot(slot), Key: b.key}}}})
	return err
}

func (b *mailbox) aimAt(peer verbs.QPAddress) error {
	_, err := b.qp.ConnectTo(peer, verbs.ConnParams{MTU: smallestMTU})
	return err
}

func (b *mailbox) send(m *message) error {
	b.sending.Lock()
	defer b.sending.Unlock()
	slot := b.memory[len(b.memory)-slotSize:]
	size, err := binary.Encode(slot, binary.BigEndian, m)
	if err == nil {
		_, err = b.qp.PostSend([]verbs.SendRequest{{Op: verbs.OpSend, Local: []verbs.SGE{{Bytes: slot[:size], Key: b.key}}}})
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), sendLimit)
	defer cancel()
	_, err = b.await(ctx, b.sends)
	return err
}

func (b *mailbox) await(ctx context.Context, cq verbs.CQ) (verbs.Completion, error) {
	var done [1]verbs.Completion
	if _, err := cq.Wait(ctx, done[:]); err != nil {
		return done[0], err
	}
	return done[0], harness.CheckDatagram(done[0], b.qp)
}

// receive is for one goroutine. It passes over a datagram that is too short for a message.
func (b *mailbox) receive(ctx context.Context) (m message, _ error) {
	for {
		c, err := b.await(ctx, b.arrived)
		if err != nil {
			return m, err
		}
		_, tooShort := binary.Decode(b.slot(int(c.ID))[min(verbs.GRHLen, c.Length):c.Length], binary.BigEndian, &m)
		if err := b.postReceive(int(c.ID)); err != nil || tooShort == nil {
			return m, err
		}
	}
}

func (b *mailbox) close() { _ = b.scope.Free() }
