package kdapl

import "slices"

// EPState is where an EP is in its life.
type EPState uint8

// The states of an EP.
const (
	Unconnected                EPState = 0
	Reserved                   EPState = 2 // for an RSP
	PassiveConnectionPending   EPState = 4 // its RSP has a request
	ActiveConnectionPending    EPState = 6
	TentativeConnectionPending EPState = 7 // it came with a request to a PSP
	Connected                  EPState = 9
	DisconnectPending          EPState = 10
	Disconnected               EPState = 11 // also after a failure to connect
	CompletionPending          EPState = 12 // it is being accepted
)

// String returns the name of the constant in C.
func (s EPState) String() string {
	return nameAt(`EP_STATE_* UNCONNECTED UNCONFIGURED_UNCONNECTED RESERVED UNCONFIGURED_RESERVED
		PASSIVE_CONNECTION_PENDING UNCONFIGURED_PASSIVE ACTIVE_CONNECTION_PENDING TENTATIVE_CONNECTION_PENDING
		UNCONFIGURED_TENTATIVE CONNECTED DISCONNECT_PENDING DISCONNECTED COMPLETION_PENDING`, int(s))
}

func (s EPState) refusal() Code {
	return [...]Code{
		Unconnected: epUnconnected, Reserved: epReserved, PassiveConnectionPending: epPassivePending,
		ActiveConnectionPending: epActivePending, TentativeConnectionPending: epTentativePending,
		Connected: epConnected, DisconnectPending: epDisconnectPending, Disconnected: epDisconnected,
		CompletionPending: epCompletionPending,
	}[s]
}

// require is called with the EP locked.
func (ep *EP) require(action string, legal ...EPState) error {
	if slices.Contains(legal, ep.state) {
		return nil
	}
	return ep.state.refusal().because("cannot %s in state %v", action, ep.state)
}

// check is require for a caller that has only the IA locked. Just the states that belong to a
// connection can change after it.
func (ep *EP) check(action string, legal ...EPState) error {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	return ep.require(action, legal...)
}

func (ep *EP) setState(state EPState) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	ep.state = state
}
