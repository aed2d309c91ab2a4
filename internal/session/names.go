package session

import "slices"

// maxDroppedNames is how many names of dropped sessions are remembered for each user.
const maxDroppedNames = 4096

// names gives each user a separate set of session names. The table's lock guards it.
type names struct {
	// newest has each user's last session of each name.
	newest map[string]map[User]*Session
	// dropped has the names whose last session has left the history. Such a name must not lead that user to another user's session.
	dropped map[User]map[string]bool
	// standing has the names that the start file gives.
	standing []string
}

func newNames() names {
	return names{newest: make(map[string]map[User]*Session), dropped: make(map[User]map[string]bool)}
}

func (n *names) add(s *Session) {
	name := s.Name()
	if name == "" {
		return
	}
	if n.newest[name] == nil {
		n.newest[name] = make(map[User]*Session)
	}
	n.newest[name][s.User()] = s
}

// drop does not hand the name back to an earlier session, whose pass a script might then read.
func (n *names) drop(s *Session) {
	name, user := s.Name(), s.User()
	if n.newest[name][user] != s {
		return
	}
	delete(n.newest[name], user)
	if len(n.newest[name]) == 0 {
		delete(n.newest, name)
	}
	if n.dropped[user] == nil {
		n.dropped[user] = make(map[string]bool)
	}
	if len(n.dropped[user]) < maxDroppedNames || slices.Contains(n.standing, name) {
		n.dropped[user][name] = true
	}
}

func (n *names) find(reader User, name string) *Session {
	byUser := n.newest[name]
	switch {
	case byUser[reader] != nil || n.dropped[reader][name]:
		return byUser[reader]
	case slices.Contains(n.standing, name):
		return byUser[Self()]
	case len(n.dropped[reader]) >= maxDroppedNames: // the reader may have used this name too
		return nil
	case len(byUser) == 1:
		for _, only := range byUser {
			return only
		}
	}
	return nil
}
