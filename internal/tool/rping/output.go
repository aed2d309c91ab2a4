package rping

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/krping"
	"github.com/krpingd/krpingd/verbs"
)

// The numbers of the states in which rping can find itself after a wait.
const (
	stateDisconnected = 10
	stateError        = 11
)

// closingLines is what rping prints on standard error at the end of a test with this result.
func closingLines(status krping.Status, verdict harness.Verdict, err error) []string {
	disconnected := fmt.Sprintf("%s DISCONNECT EVENT...", status.Role)
	switch {
	case status.Standing && status.Local.IsValid(): // its clients have had theirs
		return nil
	case verdict != harness.Failed && !status.Connected:
		return nil
	case verdict == harness.Passed && status.Role == krping.Server:
		return []string{disconnected, waitLine(krping.StepAwaitSource, stateDisconnected)}
	case verdict != harness.Failed:
		return []string{disconnected}
	}

	var lines []string
	step := krping.StepOf(err)
	completion, inCompletion := errors.AsType[*krping.CompletionError](err)
	switch {
	case step == krping.StepCheckSize: // rping finds out when its Read overruns the buffer
		lines = append(lines, completionLine(verbs.LocalProtectionError))
	case !status.Connected:
		return setUpLines(status.Role, step, err)
	case inCompletion:
		lines = append(lines, completionLine(completion.Status))
	case errno.Of(err) == unix.EBADMSG:
		lines = append(lines, "data mismatch!")
	}
	if status.Connected {
		lines = append(lines, disconnected)
	}
	state := stateError
	if errno.Of(err) == unix.ECONNRESET {
		state = stateDisconnected
	}
	if line := waitLine(step, state); line != "" {
		lines = append(lines, line)
	}
	return append(lines, fmt.Sprintf("rping %s failed: -1", status.Role))
}

func completionLine(status verbs.Status) string {
	return fmt.Sprintf("cq completion failed status %d", status)
}

// waitLine is empty for a step in which rping does not wait.
func waitLine(step krping.Step, state int) string {
	awaited := map[krping.Step]string{
		krping.StepAwaitRead: "RDMA_WRITE_ADV", krping.StepAwaitWrite: "RDMA_WRITE_COMPLETE",
		krping.StepAwaitSource: "RDMA_READ_ADV", krping.StepCheckSize: "RDMA_READ_COMPLETE", krping.StepRead: "RDMA_READ_COMPLETE",
		krping.StepAwaitSink: "RDMA_WRITE_ADV", krping.StepWrite: "RDMA_WRITE_COMPLETE",
	}[step]
	if awaited == "" {
		return ""
	}
	return fmt.Sprintf("wait for %s state %d", awaited, state)
}

// setUpLines is for a test that never connected.
func setUpLines(role krping.Role, step krping.Step, err error) []string {
	_, rejected := errors.AsType[*verbs.RejectError](err)
	switch {
	case step == krping.StepBind:
		return []string{perror("rdma_bind_addr", errno.Of(err))}
	case step == krping.StepResolve:
		return []string{perror("rdma_resolve_addr", errno.Of(err))}
	case step != krping.StepConnect:
		return nil
	case rejected:
		return []string{fmt.Sprintf("cma event RDMA_CM_EVENT_REJECTED, error %d", -int(unix.ECONNRESET))}
	case role == krping.Server:
		return []string{perror("rdma_accept", errno.Of(err)), "connect error -1"}
	}
	return []string{perror("rdma_connect", errno.Of(err)), "connect error -1"}
}

// perror words an errno as the C library does, which is Go's text with a capital.
func perror(call string, code syscall.Errno) string {
	text := code.Error()
	return call + ": " + strings.ToUpper(text[:1]) + text[1:]
}

var (
	// sharedTrace matches the module's debug lines that rping has too, once they have its name.
	sharedTrace = regexp.MustCompile(`^(created |destroy |cma_event |child cma |ESTABLISHED|accepting |allocated |rping_|rdma[_ ]|RDMA addr |Received |server [a-z]|(send|recv) completion)`)
	// kernelPointer matches the address of an object, as the kernel prints it.
	kernelPointer = regexp.MustCompile(`(cm_id|cma_id|cma|pd|cq|qp|cb) 0*([0-9a-f]+)\b`)
)

// debugLine turns a line of the module's trace into rping's, or into nothing if rping has none like it.
func debugLine(line string) string {
	line = strings.Replace(strings.TrimPrefix(line, "krping: "), "krping_", "rping_", 1)
	if !sharedTrace.MatchString(line) {
		return ""
	}
	if rest, isEvent := strings.CutPrefix(line, "cma_event type "); isEvent {
		number, rest, _ := strings.Cut(rest, " ")
		line = "cma_event type RDMA_CM_EVENT_" + eventName(number) + " " + rest
	}
	return kernelPointer.ReplaceAllString(line, "$1 0x$2")
}

func eventName(number string) string {
	return map[string]string{
		"0": "ADDR_RESOLVED", "2": "ROUTE_RESOLVED", "4": "CONNECT_REQUEST", "7": "UNREACHABLE", "8": "REJECTED",
		"9": "ESTABLISHED", "10": "DISCONNECTED",
	}[number]
}
