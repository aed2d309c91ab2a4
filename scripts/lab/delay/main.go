// Delay joins two interfaces as a long cable would, for kernels that have no netem. It runs until it is killed.
//
//	delay ONE_WAY INTERFACE INTERFACE
//
// Frames wait in the kernel, in the buffer of a packet socket, until they are old enough. Those that
// the kernel is yet to cut up stay whole, as they do on a veth.
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"net"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	queueBytes = 128 << 20
	maxFrame   = 256 << 10
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 4 {
		log.Fatal("usage: delay ONE_WAY INTERFACE INTERFACE")
	}
	delay, err := time.ParseDuration(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	var sockets [2]int
	for i, name := range os.Args[2:] {
		if sockets[i], err = open(name); err != nil {
			log.Fatalf("cannot read the frames of %s: %v", name, err)
		}
	}
	failure := make(chan error, len(sockets))
	for i, from := range sockets {
		go func() { failure <- forward(from, sockets[1-i], delay) }()
	}
	fmt.Println("forwarding")
	log.Fatal(<-failure)
}

func open(name string) (int, error) {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return 0, err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
	if err != nil {
		return 0, err
	}
	for _, option := range [][3]int{
		{unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1}, {unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1},
		{unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1}, {unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes}, {unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, queueBytes},
	} {
		if err := unix.SetsockoptInt(fd, option[0], option[1], option[2]); err != nil {
			return 0, err
		}
	}
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	return fd, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: link.Index})
}

func forward(from, to int, delay time.Duration) error {
	frame, control := make([]byte, maxFrame), make([]byte, unix.CmsgSpace(int(unsafe.Sizeof(unix.Timespec{}))))
	for {
		n, _, _, _, err := unix.Recvmsg(from, frame, control, 0)
		if err != nil {
			return fmt.Errorf("cannot read a frame: %w", err)
		}
		arrived := (*unix.Timespec)(unsafe.Pointer(&control[unix.CmsgLen(0)]))
		// Go's own timers would round the wait up to a millisecond.
		for due := time.Unix(arrived.Unix()).Add(delay); time.Now().Before(due); {
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(time.Until(due)))), nil) // the loop goes on after a signal
		}
		if _, err := unix.Write(to, frame[:n]); err != nil {
			return fmt.Errorf("cannot write a frame: %w", err)
		}
	}
}
