package verbs

// PacketCounters tell what the transport of a QP has met. They leave out the connection manager's packets.
type PacketCounters struct {
	Sent     uint64 `json:"packets_sent"`
	Received uint64 `json:"packets_received"`
	// Retransmitted counts the requests and the Read data among Sent that had been sent before.
	Retransmitted uint64 `json:"retransmitted"`
	// Timeouts counts the waits for an acknowledgement that ran out.
	Timeouts uint64 `json:"timeouts"`
	// Duplicates had been received before, and OutOfSequence came after a gap.
	Duplicates    uint64 `json:"duplicates"`
	OutOfSequence uint64 `json:"out_of_sequence"`
	// ICRCErrors were damaged, and are not among Received.
	ICRCErrors uint64 `json:"icrc_errors"`
	// ECNMarks counts the packets that a switch had marked as congested. They draw CNPs.
	ECNMarks     uint64 `json:"ecn_marks"`
	CNPsSent     uint64 `json:"cnps_sent"`
	CNPsReceived uint64 `json:"cnps_received"`

	NAKsSent     NAKCounters `json:"naks_sent"`
	NAKsReceived NAKCounters `json:"naks_received"`
}

// NAKCounters count negative acknowledgements. All but the first two kinds end the connection.
type NAKCounters struct {
	Sequence        uint64 `json:"sequence"`
	NotReady        uint64 `json:"rnr"`
	InvalidRequest  uint64 `json:"invalid_request"`
	RemoteAccess    uint64 `json:"remote_access"`
	RemoteOperation uint64 `json:"remote_operation"`
}

// Drops count the packets that came to a port, and that no connection took.
type Drops struct {
	Malformed uint64
	// Stray packets were for no connection, or from the wrong address.
	Stray uint64
	// ICRCErrors includes those that a QP has counted.
	ICRCErrors uint64
	// Overflows counts the datagrams for which the socket had no room.
	Overflows uint64
}
