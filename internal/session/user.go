package session

import "os"

// A User is the ID of whoever gave a command.
type User int

// Self is the daemon's own user.
func Self() User { return User(os.Geteuid()) }

// IsGuest reports whether the user has fewer rights than the daemon.
func (u User) IsGuest() bool { return u != 0 && u != Self() }

// User returns who started the session.
func (s *Session) User() User { return s.identity.User }

// MayControl reports whether the user may stop a session or drop it.
func (u User) MayControl(s *Session) bool { return !u.IsGuest() || u == s.identity.User }
