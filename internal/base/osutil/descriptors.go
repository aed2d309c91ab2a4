// Package osutil looks at what this process has open, reads the files that users write, and writes their reports.
package osutil

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// OpenDescriptors returns each descriptor and what it refers to.
func OpenDescriptors() map[int]string {
	open := make(map[int]string)
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if target, err := os.Readlink("/proc/self/fd/" + entry.Name()); err == nil {
			open[fd] = target
		}
	}
	return open
}

// KeepFUSEFromChildren follows a mount. go-fuse leaves its device open across exec when it mounts
// directly, and a child that held it would make the mount hang after its server's death.
func KeepFUSEFromChildren() {
	for fd, target := range OpenDescriptors() {
		if target == "/dev/fuse" {
			unix.CloseOnExec(fd)
		}
	}
}
