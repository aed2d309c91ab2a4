package wire

// Two krpingd ends put their items in frames, so that they can also speak out of turn.

// A Kind is what a frame has. One that is not known is skipped.
type Kind uint8

// The kinds.
const (
	Item Kind = iota + 1
	// Beat says that the sender's part of the test is moving.
	Beat
	// Arrived has the count of the datagrams that have.
	Arrived
	// Finished has the count of all that the sender has posted, at this size.
	Finished
	// Stop asks for the end of an endless test.
	Stop
	// Failure has the cause, as text.
	Failure
	// Receipt has the bits of a float: the rate at which datagrams arrived in the last interval of an endless test.
	Receipt
)

const (
	frameHeaderLen = 3
	// MaxFrame is the length of the longest, which is also above that of any item.
	MaxFrame = 512
)

// A Frame is its kind, 2 bytes of length, and its payload.
type Frame struct {
	Kind    Kind
	Payload []byte
}

// CountFrame returns one whose payload is a number.
func CountFrame(kind Kind, count uint64) Frame { return Frame{kind, be.AppendUint64(nil, count)} }

// Count undoes CountFrame.
func (f Frame) Count() (uint64, error) {
	if len(f.Payload) != FigureLen {
		return 0, bad("a count", f.Payload)
	}
	return be.Uint64(f.Payload), nil
}

// Encode cuts a payload that is too long.
func (f Frame) Encode() []byte {
	payload := f.Payload[:min(len(f.Payload), MaxFrame-frameHeaderLen)]
	return append(be.AppendUint16([]byte{byte(f.Kind)}, uint16(len(payload))), payload...)
}

// CutFrame returns the frame that data starts with, and its length. That is 0 if more must come.
func CutFrame(data []byte) (f Frame, length int, err error) {
	if len(data) < frameHeaderLen {
		return f, 0, nil
	}
	length = frameHeaderLen + int(be.Uint16(data[1:]))
	switch {
	case length > MaxFrame || data[0] == 0:
		return f, 0, bad("a frame", data)
	case length > len(data):
		return f, 0, nil
	}
	return Frame{Kind(data[0]), data[frameHeaderLen:length]}, length, nil
}
