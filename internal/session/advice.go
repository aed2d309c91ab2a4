package session

// What a session can say of its network, from what it knows anyway.

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/route"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/fault"
)

// warnOfRoute is for a connection that may not test the interface that the user means.
func (s *Session) warnOfRoute(local, remote netip.Addr) {
	if s.quietPass {
		return
	}
	if owner, by := route.Detour(local, remote); by != "" {
		s.Warn(fmt.Sprintf("%s: warning: %v is an address of %s, but the route to %v leaves by %s: this may not test %[3]s", s.Tool(), local, owner, remote, by))
	}
}

// advise adds to a failure that the network may have caused. quiet is how long ago the last handshake ended, or 0 if there was none.
// tos is the type of service that the session has asked for, or 0.
func advise(err error, r Result, quiet time.Duration, tos uint8) error {
	if errors.Is(err, verbs.ErrRoCEPortTaken) {
		return fmt.Errorf("%w; if a krpingd daemon with a mounted tree has the port, run the test in that daemon: %s", err, howToAttach(r.Tool))
	}
	peer := r.Peer.Addr()
	if !peer.IsValid() || peer.IsLoopback() || peer == r.Local.Addr() || errors.Is(err, fault.ErrInjected) {
		return err
	}
	code := errno.Of(err)
	// The other end gives up in the same way, and may do so first.
	isSilence := code == unix.ETIMEDOUT || code == unix.ECONNRESET && quiet >= time.Second
	switch {
	case isSilence && quiet > 0 && onlySmallPacketsPassed(r):
		until := map[bool]string{true: ", when the connection was closed"}[code == unix.ECONNRESET]
		err = errno.Errorf(code, "small packets got through, but no message of %d bytes did in %v%s: suspect the MTU of a switch port or router on the path%s",
			r.Size, quiet.Round(100*time.Millisecond), until, smallerMTU(r))
	case code == unix.ETIMEDOUT && len(r.Sizes) > 0 && r.Size > safeSize && r.Size <= 8*safeSize:
		err = fmt.Errorf("%w; smaller messages got through, so suspect the MTU of a switch port or router on the path%s", err, smallerMTU(r))
	case code != unix.ETIMEDOUT && code != unix.EHOSTUNREACH && code != unix.ENETDOWN && code != unix.EMSGSIZE && code != unix.EBADMSG:
		return err
	}
	flags := ""
	if r.Device != "" {
		flags = " --device " + escape.Word(r.Device)
	}
	if tos != 0 {
		flags += fmt.Sprint(" --tos ", tos)
	}
	return fmt.Errorf("%w; to find the cause, start krpingd doctor --listen at the other end, and run: krpingd doctor%s %s",
		err, flags, escape.Word(peer.String()))
}

// howToAttach says how a tool's test is run in a daemon. Only krpingd run has a flag for that.
func howToAttach(tool string) string {
	if tool == "krping" {
		return "give krpingd run --attach DIR, where DIR is the daemon's folder"
	}
	return "write the arguments to the file " + tool + " in the daemon's folder"
}

// safeSize is a payload that every path carries.
const safeSize = 1024

// onlySmallPacketsPassed is for a session that has had a handshake. A server that only lends its memory cannot tell.
func onlySmallPacketsPassed(r Result) bool {
	if r.hasUncounted {
		return false
	}
	const socketBuffer = 4 << 20 // Software iWARP completes a Write once it is there. Elsewhere a completion proves arrival.
	isIWARP := r.Path == nil || r.Path.MTU == 0
	noneArrived := r.Iterations == 0 || isIWARP && r.Gbps == 0 && r.Counters.WriteBytes+r.Counters.SendBytes <= socketBuffer
	return noneArrived && r.Size > safeSize && (r.Role == "client" || r.Test == "ping") && (isIWARP || r.Path.MTU > safeSize)
}

func smallerMTU(r Result) string {
	if r.Path == nil || r.Path.MTU <= safeSize {
		return ""
	}
	return fmt.Sprintf(" (the path MTU is %d, and %d fits any Ethernet)", r.Path.MTU, safeSize)
}
