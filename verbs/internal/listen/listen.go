// Package listen lets providers read the options of a listener, which package verbs keeps opaque to programs.
package listen

// Params holds the values that the options set.
type Params struct {
	TOS      *uint8
	Datagram bool
}

// NewParams applies the options in order.
func NewParams[Option ~func(*Params)](options []Option) (p Params) {
	for _, apply := range options {
		apply(&p)
	}
	return p
}
