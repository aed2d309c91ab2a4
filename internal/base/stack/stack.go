// Package stack keeps the stacks of long-lived goroutines small.
//
// A goroutine's stack doubles whenever a call needs more, and it shrinks only if less than a quarter is in use. So one
// deep call while a session starts would cost that session 8 KiB or more for as long as it runs.
package stack

import "iter"

// Borrow runs work on a temporary stack, which is freed when work returns. It uses a coroutine, because a coroutine
// stays in the caller's network namespace and passes any panic on to the caller.
func Borrow[T any](work func() (T, error)) (T, error) {
	next, stop := iter.Pull2(func(yield func(T, error) bool) { yield(work()) })
	defer stop()
	answer, err, _ := next()
	return answer, err
}
