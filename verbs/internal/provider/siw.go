package provider

import "time"

// The times that Linux's Soft-iWARP needs from its peer, whether that is package iwarp or siw itself.
const (
	// SiwReplyGap is how long a responder waits to speak first. siw drops the connection if an FPDU
	// comes right behind the MPA reply.
	SiwReplyGap = 150 * time.Millisecond
	// SiwFirstNudge is how long after a first message an empty Write follows, if nothing has come
	// back. siw misses an FPDU that arrives just after its handshake, until more bytes follow.
	SiwFirstNudge = 50 * time.Millisecond
	// SiwFINGap is how long a FIN is held back. siw fails a Send that has arrived, if the FIN comes
	// back before its transmit routine has returned.
	SiwFINGap = 50 * time.Millisecond
)

// A TCP receiver may delay an acknowledgement by 40 ms. Linux sends it at once after two short segments in a row.
// So [verbs.QP.Unacknowledged] sends up to AckPrompts empty Writes, each of EmptyWriteLen bytes, behind the last work.
// It must wait until TCP has sent that work. TCP would otherwise join the empty Writes to the last segment of the work.
const (
	AckPrompts    = 2
	EmptyWriteLen = 20
)
