package stats

import (
	"fmt"

	"github.com/krpingd/krpingd/verbs"
)

// Counters count the work that one end posted and that has completed.
type Counters struct {
	SendBytes  uint64 `json:"send_bytes"`
	SendMsgs   uint64 `json:"send_msgs"`
	RecvBytes  uint64 `json:"recv_bytes"`
	RecvMsgs   uint64 `json:"recv_msgs"`
	WriteBytes uint64 `json:"write_bytes"`
	WriteMsgs  uint64 `json:"write_msgs"`
	ReadBytes  uint64 `json:"read_bytes"`
	ReadMsgs   uint64 `json:"read_msgs"`
}

// Add adds times as much as more.
func (c *Counters) Add(more Counters, times uint64) {
	c.SendBytes += times * more.SendBytes
	c.SendMsgs += times * more.SendMsgs
	c.RecvBytes += times * more.RecvBytes
	c.RecvMsgs += times * more.RecvMsgs
	c.WriteBytes += times * more.WriteBytes
	c.WriteMsgs += times * more.WriteMsgs
	c.ReadBytes += times * more.ReadBytes
	c.ReadMsgs += times * more.ReadMsgs
}

// Repeated returns the counters of so many work requests of one length.
func Repeated(op verbs.Opcode, length int, times uint64) (all Counters) {
	var one Counters
	one.count(op, uint64(length))
	all.Add(one, times)
	return all
}

func (c *Counters) count(op verbs.Opcode, length uint64) {
	var bytes, messages *uint64
	switch op {
	case verbs.OpSend, verbs.OpSendInvalidate, verbs.OpSendImmediate:
		bytes, messages = &c.SendBytes, &c.SendMsgs
	case verbs.OpRecv:
		bytes, messages = &c.RecvBytes, &c.RecvMsgs
	case verbs.OpWrite, verbs.OpWriteImmediate:
		bytes, messages = &c.WriteBytes, &c.WriteMsgs
	case verbs.OpRead, verbs.OpReadInvalidate, verbs.OpCompareSwap, verbs.OpFetchAdd:
		bytes, messages = &c.ReadBytes, &c.ReadMsgs
	case verbs.OpFastRegister, verbs.OpBind, verbs.OpInvalidate:
		return
	default:
		panic(fmt.Sprintf("there is no counter for %v", op))
	}
	*bytes += length
	*messages++
}

// String gives the counters as the krping module prints them.
func (c Counters) String() string {
	return fmt.Sprint(c.SendBytes, c.SendMsgs, c.RecvBytes, c.RecvMsgs, c.WriteBytes, c.WriteMsgs, c.ReadBytes, c.ReadMsgs)
}

// Clients counts how the tests of a standing server's clients have ended.
type Clients struct {
	Passed  int `json:"passed"`
	Failed  int `json:"failed"`
	Stopped int `json:"stopped"`
}
