//go:build ibverbs

package ibverbs

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// inetDiagRequest is the kernel's inet_diag_req_v2, after its netlink header.
type inetDiagRequest struct {
	Header                          unix.NlMsghdr
	Family, Protocol, Extensions, _ uint8
	States                          uint32
	LocalPort, RemotePort           [2]byte
	Local, Remote                   [16]byte
	Interface                       uint32
	Cookie                          [2]uint32
}

const (
	inetDiagInfo = 2
	// inetDiagMsgLen is the size of inet_diag_msg, which the attributes follow. Its field idiag_wqueue is at wqueueAt.
	inetDiagMsgLen, wqueueAt = 72, 60
)

// tcpState is what the kernel tells of one TCP connection.
type tcpState struct {
	unix.TCPInfo
	// unacknowledged counts the bytes that have been written to the socket, and that the peer has not acknowledged.
	unacknowledged int
}

// tcpInfo asks the kernel about a TCP connection whose socket this process does not have.
func tcpInfo(local, remote netip.AddrPort) (info tcpState, found bool) {
	request := inetDiagRequest{
		Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, Extensions: 1 << (inetDiagInfo - 1),
		States: ^uint32(0), Cookie: [2]uint32{^uint32(0), ^uint32(0)},
	}
	if local.Addr().Is4() {
		request.Family = unix.AF_INET
	}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	binary.BigEndian.PutUint16(request.LocalPort[:], local.Port())
	binary.BigEndian.PutUint16(request.RemotePort[:], remote.Port())
	copy(request.Local[:], local.Addr().AsSlice())
	copy(request.Remote[:], remote.Addr().AsSlice())
	question, _ := binary.Append(nil, binary.NativeEndian, request) // it has a fixed size

	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return info, false
	}
	defer func() { _ = unix.Close(fd) }()
	_, _ = unix.Write(fd, question) // the kernel answers within this call, or else the read fails
	answer := make([]byte, 4096)
	n, _ := unix.Read(fd, answer)
	messages, _ := syscall.ParseNetlinkMessage(answer[:max(n, 0)])
	if len(messages) == 0 || messages[0].Header.Type != unix.SOCK_DIAG_BY_FAMILY {
		return info, false
	}
	info.unacknowledged = int(binary.NativeEndian.Uint32(messages[0].Data[wqueueAt:]))
	for rest := messages[0].Data[inetDiagMsgLen:]; len(rest) >= unix.SizeofRtAttr; {
		length, kind := int(binary.NativeEndian.Uint16(rest)), binary.NativeEndian.Uint16(rest[2:])
		if kind == inetDiagInfo { // an older kernel's is shorter
			padded := append(bytes.Clone(rest[unix.SizeofRtAttr:length]), make([]byte, unix.SizeofTCPInfo)...)
			_, err := binary.Decode(padded, binary.NativeEndian, &info.TCPInfo)
			return info, err == nil
		}
		rest = rest[min(max((length+3)&^3, unix.SizeofRtAttr), len(rest)):]
	}
	return info, false
}

// siwDeadAfter is well above the time between keepalives, which is when the last acknowledgement may be from.
const siwDeadAfter = 35 * time.Second

// unacknowledgedFor returns how long siw's TCP has been repeating itself to a silent host, or 0. siw completes a
// Write as soon as TCP has it, and lets TCP try for a quarter of an hour.
func (d *device) unacknowledgedFor(local, remote netip.AddrPort) time.Duration {
	if !d.isSiw() {
		return 0
	}
	if info, found := tcpInfo(local, remote); found && (info.Retransmits > 1 || info.Probes > 1) {
		return time.Duration(info.Last_ack_recv) * time.Millisecond
	}
	return 0
}
