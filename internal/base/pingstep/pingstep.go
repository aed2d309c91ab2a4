// Package pingstep lets package krping tell the rping tool where a test failed, with no exported API
// for it. rping has a message of its own for each place.
package pingstep

import (
	"errors"

	"github.com/krpingd/krpingd/verbs"
)

// A Step is a place in a ping test.
type Step uint8

// The steps. The zero value is any other place.
const (
	LookUp Step = iota + 1
	Bind
	Resolve
	Connect
	// A client waits in these for the go-ahead that follows the server's Read, and its Write.
	AwaitRead
	AwaitWrite
	// These are a server's.
	AwaitSource
	CheckSize
	Read
	AwaitSink
	Write
)

type stepError struct {
	error
	step Step
}

func (e stepError) Unwrap() error { return e.error }

// Mark returns an error that reads as err and has a step, or nil for nil.
func Mark(step Step, err error) error {
	if err == nil {
		return nil
	}
	return stepError{err, step}
}

// Of returns the step of err.
func Of(err error) Step {
	marked, _ := errors.AsType[stepError](err)
	return marked.step
}

// A CompletionError is work that ended with a status other than success or a flush.
type CompletionError struct {
	Op     verbs.Opcode
	Status verbs.Status
	Err    error
}

func (e *CompletionError) Error() string { return e.Err.Error() }
func (e *CompletionError) Unwrap() error { return e.Err }
