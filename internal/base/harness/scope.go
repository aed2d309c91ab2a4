package harness

import (
	"cmp"
	"slices"
)

// A Scope frees objects in the reverse order of their making. Its zero value is empty.
type Scope struct {
	frees []func() error
}

// Add has the scope call free.
func (s *Scope) Add(free func() error) { s.frees = append(s.frees, free) }

// Empty reports whether the scope has nothing to free.
func (s *Scope) Empty() bool { return len(s.frees) == 0 }

// Free frees all that the scope has so far, and returns the first error.
func (s *Scope) Free() (err error) {
	for _, free := range slices.Backward(s.frees) {
		err = cmp.Or(err, free())
	}
	s.frees = nil
	return err
}

// Close is Free to defer. Its failure becomes the result of a test that had none.
func (s *Scope) Close(result *error) {
	*result = cmp.Or(*result, During("cannot free the test's resources", s.Free()))
}
