// Package rpc is the request-and-reply protocol between krpingd processes. It runs over any byte stream: the TCP
// connection to a doctor's listener, the standard streams of ssh or srun, a daemon's socket, or a file of its tree.
//
// A launcher's streams are shared with login banners and, under Slurm, with every other agent. Each frame is
// therefore one line that makes sense alone:
//
//	@krpingd SERVER KIND WORD BODY
//
// The server speaks first, with a hello. The client then sends calls, and the server answers them in any order.
// A call and its answer are JSON, and carry a CRC-32, because the link under test may corrupt what TCP's checksum
// lets through. Both ends say every two seconds that they are alive.
//
// Every message has a size limit, and every call has a time limit that both ends enforce. net/rpc has neither
// limit, cannot cancel a call, and cannot share its stream, which is why it is not used here.
package rpc

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strings"
	"time"
)

// protocol changes whenever a peer of an earlier release could no longer understand the frames or the methods.
const protocol = "2"

type kind string

// The comment of each kind gives the frame's word and its body.
const (
	kindHello     kind = "hello"     // PROTOCOL VERSION: the server's first frame
	kindCall      kind = "call"      // ID, and then CRC METHOD MILLISECONDS JSON
	kindPart      kind = "part"      // ID, and then CRC TEXT: a piece of an answer
	kindDone      kind = "done"      // ID, and then CRC TEXT: the last piece of an answer
	kindError     kind = "error"     // ID, and then CRC ERRNO TEXT: in the place of an answer
	kindExit      kind = "exit"      // STATUS TEXT: the server has ended, or refuses to serve
	kindCorrupted kind = "corrupted" // The server has received a frame that arrived changed.
	kindAlive     kind = "alive"
)

// Marker begins every frame. A shell script can print an exit frame with it.
const Marker = "@krpingd "

// onlyServer is the name of a server that has its stream to itself.
const onlyServer = "-"

const (
	// MaxRequest is several times the largest call, which is a batch of 32 probes.
	MaxRequest = 32 << 10
	// DefaultMaxAnswer is many times the snapshot of a large host.
	DefaultMaxAnswer = 1 << 20
	// MaxCallTime is the longest time limit that a server grants to a call.
	MaxCallTime = 5 * time.Minute

	// sharedPart keeps a server's lines whole under Slurm, which mixes lines of more than 1,024 bytes.
	sharedPart = 700
	ownPart    = 16 << 10

	aliveEvery = 2 * time.Second
	// A client gives up a server that has been silent for serverSilenceLimit.
	serverSilenceLimit = 10 * time.Second
	// ClientSilenceLimit is how long a server on a shared stream outlives a silent client. It is long, because a user
	// may suspend the client.
	ClientSilenceLimit = time.Minute
)

// ErrCorrupted means that a frame arrived changed, at either end.
var ErrCorrupted = errors.New("a message arrived changed")

type frame struct {
	server string
	kind   kind
	word   string
	body   []byte
}

func (k kind) hasCRC() bool { return k == kindCall || k == kindPart || k == kindDone || k == kindError }

func (f frame) crc() string {
	sum := crc32.ChecksumIEEE([]byte(string(f.kind) + " " + f.word))
	return fmt.Sprintf("%08x ", crc32.Update(sum, crc32.IEEETable, f.body))
}

func (f frame) line() []byte {
	line := []byte(Marker + f.server + " " + string(f.kind) + " " + f.word + " ")
	if f.kind.hasCRC() {
		line = append(line, f.crc()...)
	}
	return append(append(line, f.body...), '\n')
}

// parseFrame leaves the CRC in the body, so that a server spends nothing on the frames of other servers.
func parseFrame(line []byte) (f frame, isFrame bool) {
	_, text, _ := bytes.Cut(line, []byte(Marker)) // A banner may lack its last newline.
	fields := bytes.SplitN(text, []byte(" "), 4)
	if len(fields) < 4 {
		return f, false
	}
	return frame{server: string(fields[0]), kind: kind(fields[1]), word: string(fields[2]), body: fields[3]}, true
}

// verify removes the CRC from a parsed frame, and reports whether the frame is intact.
func (f *frame) verify() bool {
	const crcLen = 9
	switch {
	case !f.kind.hasCRC():
		return f.kind == kindHello || f.kind == kindExit || f.kind == kindCorrupted || f.kind == kindAlive
	case len(f.body) < crcLen:
		return false
	}
	sent := string(f.body[:crcLen])
	f.body = f.body[crcLen:]
	return sent == f.crc()
}

// readLines calls each for every line until each returns false or the stream ends. A line is valid only during the call.
func readLines(from io.Reader, limit int, each func(line []byte) bool) error {
	const framing = 1024
	scanner := bufio.NewScanner(from)
	scanner.Buffer(nil, limit+framing)
	scanner.Split(func(data []byte, _ bool) (int, []byte, error) { return bufio.ScanLines(data, false) }) // A cut line is no frame.
	for scanner.Scan() {
		if !each(scanner.Bytes()) {
			break
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("it sent a line of more than %d KiB", limit>>10)
	}
	return nil
}

// Hello returns the first line of a server of that name. A shell script can print it to say that it is ready.
func Hello(server string) string {
	return strings.TrimSuffix(string(frame{server: server, kind: kindHello, word: protocol, body: []byte("script")}.line()), "\n")
}
