package agent

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/inet"
)

// Reachability is what one host can tell about another that has no agent.
type Reachability string

// The outcomes of Reach.
const (
	Answers Reachability = "answers"
	Silent  Reachability = "silent"
	// Unknown says that this host cannot look the name up, or has no route to it.
	Unknown Reachability = "unknown"
)

// reachLimit allows for one retransmitted SYN, and for a slow name server.
const reachLimit = 1500 * time.Millisecond

// reach connects to the port of ssh, and sends a datagram to the first port of traceroute. A refusal is an answer too.
func reach(ctx context.Context, name string) (Reachability, error) {
	const sshPort, unusedPort = 22, 33434
	addr, err := inet.LookUp(ctx, "ip", name, reachLimit)
	if err != nil {
		return Unknown, nil // A name with no address is an observation.
	}
	ctx, cancel := context.WithTimeout(ctx, reachLimit)
	defer cancel()
	outcomes := make(chan error, 2)
	go func() { outcomes <- knock(ctx, "tcp", netip.AddrPortFrom(addr, sshPort)) }()
	go func() { outcomes <- knock(ctx, "udp", netip.AddrPortFrom(addr, unusedPort)) }()
	verdict := Silent
	for range cap(outcomes) {
		switch err := <-outcomes; {
		case err == nil || errors.Is(err, unix.ECONNREFUSED):
			verdict = Answers
			cancel()
		case verdict == Silent && !errors.Is(err, unix.EHOSTUNREACH) && !os.IsTimeout(err):
			verdict = Unknown
		}
	}
	return verdict, nil
}

func knock(ctx context.Context, network string, at netip.AddrPort) error {
	conn, err := new(net.Dialer).DialContext(ctx, network, at.String())
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	if network == "tcp" {
		return nil
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	if _, err = conn.Write(nil); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	return err
}
