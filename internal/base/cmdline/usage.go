package cmdline

// A UsageError is a bad command line for which a program has words of its own. With no mount, they are
// printed in the place of a session's closing line.
type UsageError struct {
	Cause          error
	Stdout, Stderr string
}

func (e *UsageError) Error() string { return e.Cause.Error() }
func (e *UsageError) Unwrap() error { return e.Cause }
