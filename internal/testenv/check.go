package testenv

import (
	"errors"
	"io"
	"strings"
	"testing"
)

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Equal ends the test unless got is want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %+v, want %+v", what, got, want)
	}
}

// Fails ends the test unless err matches want and its text has each of the phrases.
func Fails(t testing.TB, err, want error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("the error is %v, want %v", err, want)
	}
	Contains(t, err.Error(), phrases...)
}

// Contains ends the test unless text has the phrases, in that order.
func Contains(t testing.TB, text string, phrases ...string) {
	t.Helper()
	rest := text
	for _, phrase := range phrases {
		var found bool
		_, rest, found = strings.Cut(rest, phrase)
		if !found {
			t.Fatalf("%q is missing, or out of order, in:\n%s", phrase, text)
		}
	}
}

// CloseLater closes object when the test ends, and fails the test if that fails.
func CloseLater(t testing.TB, object io.Closer) {
	t.Cleanup(func() {
		if err := object.Close(); err != nil {
			t.Errorf("closing a %T: %v", object, err)
		}
	})
}
