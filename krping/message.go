package krping

import (
	"encoding/binary"
	"regexp"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
)

// messageSize is the length of every message: the module's advert and go-ahead, and a notice.
const messageSize = 16

// An advert offers a buffer to the peer.
type advert struct {
	verbs.Remote
	length int
}

func (a advert) encode(message []byte) {
	binary.BigEndian.PutUint64(message, a.Addr)
	binary.BigEndian.PutUint32(message[8:], uint32(a.Key))
	binary.BigEndian.PutUint32(message[12:], uint32(a.length))
}

func decodeAdvert(message []byte) advert {
	return advert{
		Remote: verbs.Remote{Addr: binary.BigEndian.Uint64(message), Key: verbs.Key(binary.BigEndian.Uint32(message[8:]))},
		length: int(binary.BigEndian.Uint32(message[12:])),
	}
}

// check refuses what no krping or rping would send, since another size= could not cure that.
func (a advert) check() error {
	if a.length >= 1 && a.length <= maxSize {
		return nil
	}
	var message [messageSize]byte
	a.encode(message[:])
	return errno.Errorf(unix.EPROTO, "the peer's message, %x, offers %d bytes and so is no advert: is it running the same test of krping or rping?", message, a.length)
}

// perftestVersion is the first message of either end of perftest, when that runs with -R.
var perftestVersion = regexp.MustCompile(`^([0-9]{1,2}\.[0-9]{1,3})\x00{10,}$`)

// checkNotPerftest is for the first message of a peer that is not krpingd.
func checkNotPerftest(message []byte) error {
	if version := perftestVersion.FindSubmatch(message); version != nil {
		return errno.Errorf(unix.EPROTO, "the peer looks like perftest %s (ib_write_bw and its kin), which has another protocol than krping", version[1])
	}
	return nil
}

// A notice is a message about the course of a test, which only krpingd ends exchange. It is "KRP", its
// kind, the number of iterations, and four zeros. So it cannot be an advert, which ends in a length that
// is never 0.
type notice struct {
	kind       noticeKind
	iterations uint64
}

type noticeKind byte

const (
	// goodbye comes from an end that has finished, or that was stopped between iterations.
	goodbye noticeKind = 'D'
	// stopRequest asks the client of a stopped server to end.
	stopRequest noticeKind = 'S'
	// These answer it in the place of a goodbye: the client was endless, or had more to do.
	stoppedEndless noticeKind = 'E'
	stoppedEarly   noticeKind = 'C'
	// warmedUp is the goodbye of a warm-up, and the answer to that.
	warmedUp noticeKind = 'W'
	// credit lets a client with op=send go on.
	credit noticeKind = 'R'
)

const noticePrefix = "KRP"

func (n notice) encode(message []byte) {
	clear(message)
	message[copy(message, noticePrefix)] = byte(n.kind)
	binary.BigEndian.PutUint64(message[len(noticePrefix)+1:], n.iterations)
}

// decodeNotice returns the zero notice for any other message.
func decodeNotice(message []byte) notice {
	if len(message) != messageSize || string(message[:len(noticePrefix)]) != noticePrefix || decodeAdvert(message).length != 0 {
		return notice{}
	}
	return notice{kind: noticeKind(message[len(noticePrefix)]), iterations: binary.BigEndian.Uint64(message[len(noticePrefix)+1:])}
}
