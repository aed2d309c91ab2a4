package agent

import "github.com/krpingd/krpingd/krping"

// isPartner reports whether a client asks for no more memory than the stages of a Test need. The server listens on the
// network, and may run inside a daemon, so this check must come before the client's test allocates anything.
func isPartner(asked krping.Status) bool {
	if asked.Size < 1 || asked.Size > writeSize { // The size is 0 if the client is not krpingd, and could still ask for any size.
		return false
	}
	// A validated stream would take megabytes for its slots.
	return asked.Kind != krping.Bandwidth || asked.QPs == 1 && !asked.Validate
}
