// Package launch starts one agent on each host, through ssh or Slurm, and calls it over the launcher's standard streams.
//
// Those streams are shared: with a login banner, and under Slurm with every other agent. So each line stands by itself,
//
//	@krpingd HOST KIND REST
//
// and any other text is passed over. An agent ends when its input does, or falls silent.
package launch

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"time"
)

// protocol changes when the calls do, in a way that an older agent would not understand.
const protocol = "1"

// AgentCommand is the subcommand that runs Serve. The host's name follows it.
const AgentCommand = "fabric-agent"

type kind string

const (
	kindHello kind = "hello" // PROTOCOL VERSION; an agent's first line
	kindCall  kind = "call"  // ID JSON
	kindPart  kind = "part"  // ID TEXT; a piece of an answer
	kindDone  kind = "done"  // ID TEXT; its last piece
	kindError kind = "error" // ID TEXT; in the place of an answer
	kindExit  kind = "exit"  // STATUS TEXT; from the shell around an agent that has ended
	kindAlive kind = "alive" // says nothing else
)

const (
	marker = "@krpingd "
	// maxPart keeps an agent's lines whole, since Slurm mixes those of over 1024 bytes.
	maxPart = 700
	// maxMessage is many times the description of a large host.
	maxMessage = 1 << 20

	// Both sides say that they are alive. An agent waits for longer, since a user may suspend the coordinator.
	aliveEvery, silenceLimit, agentSilenceLimit = 2 * time.Second, time.Minute, 10 * time.Second
)

type line struct {
	host string
	kind kind
	// word is an id, a status or a protocol.
	word string
	rest []byte
}

func (l line) bytes() []byte {
	return append(append([]byte(marker+l.host+" "+string(l.kind)+" "+l.word+" "), l.rest...), '\n')
}

// readLines calls each for the lines of the protocol, and other for the rest. The bytes are valid only in the call.
func readLines(from io.Reader, each func(line), other func(text []byte)) {
	scanner := bufio.NewScanner(from)
	scanner.Buffer(nil, maxMessage)
	for scanner.Scan() {
		_, text, _ := bytes.Cut(scanner.Bytes(), []byte(marker)) // a banner may lack its last newline
		if fields := bytes.SplitN(text, []byte(" "), 4); len(fields) == 4 {
			each(line{host: string(fields[0]), kind: kind(fields[1]), word: string(fields[2]), rest: fields[3]})
		} else {
			other(scanner.Bytes())
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		other([]byte("it wrote a line of more than 1 MiB"))
	}
}
