package krping

import (
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/verbs"
)

// A logger writes the lines of one test. Its address stands for the module's cm_id.
type logger struct {
	env            Env
	verbose, debug bool
}

func newLogger(env Env, c *config) *logger {
	return &logger{env: env, verbose: c.verbose, debug: c.debug}
}

func (l *logger) print(line string) {
	if l.env.Log != nil {
		l.env.Log("krping: " + line)
	}
}

func (l *logger) warn(line string) {
	if l.env.Warn == nil {
		l.print("warning: " + line)
	} else {
		l.env.Warn("krping: warning: " + line)
	}
}

// data is the line of the verbose option.
func (l *logger) data(label string, data []byte) {
	switch {
	case !l.verbose:
	case l.env.Data != nil:
		l.env.Data(data)
	default:
		l.print(label + escape.PeerHead(data))
	}
}

// tracing guards each trace line that takes work to format, so that a ping allocates nothing.
func (l *logger) tracing() bool {
	return l.env.Trace != nil && (l.debug || l.env.Tracing != nil && l.env.Tracing())
}

func (l *logger) trace(line string) {
	if l.tracing() {
		l.env.Trace(line)
	}
}

// pointer formats the address of an object as the kernel does.
func pointer[T any](object T) string {
	return fmt.Sprintf("%016s", strings.TrimPrefix(fmt.Sprintf("%p", any(object)), "0x"))
}

// A cmEvent is an event of the kernel's connection manager, by its number in the trace.
type cmEvent int

const (
	addrResolved   cmEvent = 0
	routeResolved  cmEvent = 2
	connectRequest cmEvent = 4
	unreachable    cmEvent = 7
	rejected       cmEvent = 8
	established    cmEvent = 9
	disconnected   cmEvent = 10
)

// traceEvent names the connection by its request on a server, where the logger stands for the listener.
func (l *logger) traceEvent(event cmEvent, child verbs.Request) {
	id, relation := pointer(l), "parent"
	if child != nil {
		id, relation = pointer(child), "child"
	}
	l.trace(fmt.Sprintf("cma_event type %d cma_id %s (%s)", event, id, relation))
}

func (l *logger) traceCompletion(c *verbs.Completion) {
	switch {
	case c.Status == verbs.Flushed:
		l.trace("cq flushed")
	case c.Status != verbs.Success:
	case c.Op == verbs.OpSend, c.Op == verbs.OpSendInvalidate:
		l.trace("send completion")
	case c.Op == verbs.OpRecv:
		l.trace("recv completion")
	case c.Op == verbs.OpWrite:
		l.trace("rdma write completion")
	case c.Op == verbs.OpRead, c.Op == verbs.OpReadInvalidate:
		l.trace("rdma read completion")
	}
}

// traceCompletions is for good ones that a loop has taken.
func (l *logger) traceCompletions(op verbs.Opcode, count uint64) {
	for i := uint64(0); i < count && l.tracing(); i++ {
		l.traceCompletion(&verbs.Completion{Op: op})
	}
}
