package krping

import (
	"fmt"
	"strings"

	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/verbs"
)

func (r *run) log(line string) {
	if r.env.Log != nil {
		r.env.Log("krping: " + line)
	}
}

// logData is the line of the verbose option.
func (r *run) logData(label string, data []byte) {
	if r.config.verbose {
		r.log(label + escape.PeerHead(data))
	}
}

// tracing guards each trace line that takes work to format, so that a ping allocates nothing.
func (r *run) tracing() bool {
	return r.env.Trace != nil && (r.config.debug || r.env.Tracing != nil && r.env.Tracing())
}

func (r *run) trace(line string) {
	if r.tracing() {
		r.env.Trace(line)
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

// traceEvent names the connection by its request on a server, where the run stands for the listener.
func (r *run) traceEvent(event cmEvent, child verbs.Request) {
	id, relation := pointer(r), "parent"
	if child != nil {
		id, relation = pointer(child), "child"
	}
	r.trace(fmt.Sprintf("cma_event type %d cma_id %s (%s)", event, id, relation))
}

func (r *run) traceCompletion(c *verbs.Completion) {
	switch {
	case c.Status == verbs.Flushed:
		r.trace("cq flushed")
	case c.Status != verbs.Success:
	case c.Op == verbs.OpSend, c.Op == verbs.OpSendInvalidate:
		r.trace("send completion")
	case c.Op == verbs.OpRecv:
		r.trace("recv completion")
	case c.Op == verbs.OpWrite:
		r.trace("rdma write completion")
	case c.Op == verbs.OpRead, c.Op == verbs.OpReadInvalidate:
		r.trace("rdma read completion")
	}
}
