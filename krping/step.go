package krping

import (
	"errors"

	"github.com/krpingd/krpingd/verbs"
)

// A Step is a place in a ping test. [StepOf] tells at which step a test has failed.
type Step uint8

// The steps. The zero value is any other place.
const (
	StepLookUp Step = iota + 1
	StepBind
	StepResolve
	StepConnect
	// In these steps a client waits for the go-ahead that follows the server's Read, or the server's Write.
	StepAwaitRead
	StepAwaitWrite
	// The remaining steps are a server's.
	StepAwaitSource
	StepCheckSize
	StepRead
	StepAwaitSink
	StepWrite
)

type stepError struct {
	error
	step Step
}

func (e stepError) Unwrap() error { return e.error }

// atStep returns an error that reads as err and has a step. It returns nil if err is nil.
func atStep(step Step, err error) error {
	if err == nil {
		return nil
	}
	return stepError{err, step}
}

// StepOf returns the step at which a test has failed with err.
func StepOf(err error) Step {
	marked, _ := errors.AsType[stepError](err)
	return marked.step
}

// A CompletionError is work that has ended with a status other than success or a flush.
type CompletionError struct {
	Op     verbs.Opcode
	Status verbs.Status
	Err    error
}

func (e *CompletionError) Error() string { return e.Err.Error() }

// Unwrap returns the error that describes the status.
func (e *CompletionError) Unwrap() error { return e.Err }
