package sandbox

import (
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// forbidKernelCalls keeps the command from the machine's modules and log by any way that no
// stand-in covers, such as an applet that is built into BusyBox's shell. Those get EPERM.
func forbidKernelCalls() error {
	arch, known := map[string]uint32{
		"386": unix.AUDIT_ARCH_I386, "amd64": unix.AUDIT_ARCH_X86_64, "arm": unix.AUDIT_ARCH_ARM,
		"arm64": unix.AUDIT_ARCH_AARCH64, "loong64": unix.AUDIT_ARCH_LOONGARCH64, "ppc64": unix.AUDIT_ARCH_PPC64,
		"ppc64le": unix.AUDIT_ARCH_PPC64LE, "riscv64": unix.AUDIT_ARCH_RISCV64, "s390x": unix.AUDIT_ARCH_S390X,
	}[runtime.GOARCH]
	if !known {
		return fmt.Errorf("the kernel cannot be guarded on %s", runtime.GOARCH)
	}
	const (
		load                 = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		ifEqual              = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		give                 = unix.BPF_RET | unix.BPF_K
		callField, archField = 0, 4
	)
	// A jump counts the instructions that it skips.
	filter := []unix.SockFilter{
		{Code: load, K: archField},
		{Code: ifEqual, K: arch, Jf: 5},
		{Code: load, K: callField},
		{Code: ifEqual, K: unix.SYS_INIT_MODULE, Jt: 4},
		{Code: ifEqual, K: unix.SYS_FINIT_MODULE, Jt: 3},
		{Code: ifEqual, K: unix.SYS_DELETE_MODULE, Jt: 2},
		{Code: ifEqual, K: unix.SYS_SYSLOG, Jt: 1},
		{Code: give, K: unix.SECCOMP_RET_ALLOW},
		{Code: give, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, code := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	if code != 0 {
		return fmt.Errorf("cannot guard the kernel with seccomp: %w", code)
	}
	return nil
}
