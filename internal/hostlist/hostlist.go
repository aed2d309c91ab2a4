// Package hostlist reads lists of hosts, as Slurm writes them and as clusters keep them in files.
//
// A file has one form throughout, which file.go recognises: a table that a scheduler has printed (table.go), an Ansible
// inventory (inventory.go), the form of /etc/hosts (etchosts.go), or plain lists with what MPI adds to them (plain.go).
// No form may drop a part of an entry that changes which machine is meant. Such a part is either used or refused.
package hostlist

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
)

// MaxHosts is the length of the longest list.
const MaxHosts = 1 << 16

const (
	maxName = 253
	// maxNamed bounds the work of a list that repeats its hosts.
	maxNamed = 8 * MaxHosts
)

var (
	errTooMany = fmt.Errorf("there are more than %d hosts", MaxHosts)

	// A name must be one word to a shell, and no option to ssh.
	plainName = regexp.MustCompile(`^\w[\w.-]*$`)
)

// ErrEmpty ends the error for a list or a file that has no name in it.
var ErrEmpty = errors.New("names no host")

// Parse takes names and ranges with commas or spaces between them, as in "node[01-64,70],gpu7", or else "@FILE".
// It drops repeats.
func Parse(text string) ([]string, error) {
	if path, isFile := strings.CutPrefix(text, "@"); isFile {
		return ReadFile(path)
	}
	var l list
	if err := l.addWords(splitList(text)); err != nil {
		return nil, err
	}
	if l.hosts == nil {
		return nil, fmt.Errorf("the list %w", ErrEmpty)
	}
	return l.hosts, nil
}

// A list keeps the order in which its hosts were first named.
type list struct {
	hosts []string
	has   map[string]bool
	// named counts repeats too, which also take time.
	named int
}

// addPattern adds each host of a name that may have ranges.
func (l *list) addPattern(pattern string) error {
	names, err := l.expand(pattern)
	for i := 0; i < len(names) && err == nil; i++ {
		err = l.add(names[i])
	}
	return err
}

func (l *list) add(entry string) error {
	if err := checkEntry(entry); err != nil {
		return fmt.Errorf("%.60q %w", entry, err)
	}
	if l.has == nil {
		l.has = make(map[string]bool)
	}
	if key := strings.ToLower(entry); !l.has[key] {
		l.has[key], l.hosts = true, append(l.hosts, entry)
	}
	if len(l.hosts) > MaxHosts {
		return errTooMany
	}
	return nil
}

// checkEntry takes HOST or USER@HOST.
func checkEntry(entry string) error {
	user, host, hasUser := strings.Cut(entry, "@")
	if !hasUser {
		host = entry
	}
	addr, err := netip.ParseAddr(host)
	switch isAddr := err == nil && addr.Zone() == ""; {
	case len(entry) > maxName:
		return errTooLong
	case strings.HasPrefix(entry, "-"):
		return errors.New("begins with -, and would be taken for an option")
	case !isAddr && strings.Trim(host, "0123456789.") == "":
		return errors.New("is neither a name nor a whole address")
	case !isAddr && !plainName.MatchString(host), hasUser && !plainName.MatchString(user):
		return errors.New("is no host name, which may have only letters, digits, dots, dashes and underscores")
	}
	return nil
}

// withUser returns the entry with which ssh logs in as user, who may be empty.
func withUser(entry, user string) (string, error) {
	own, _, hasOwn := strings.Cut(entry, "@")
	switch {
	case user == "" || hasOwn && own == user:
		return entry, nil
	case hasOwn:
		return "", fmt.Errorf("%.60q is also given the user %.60q: keep one of the two users", entry, user)
	}
	return user + "@" + entry, nil
}

// checkPort refuses a port of ssh other than the usual one, since another port of the same address can be another machine.
func checkPort(word, port string) error {
	if port == "22" {
		return nil
	}
	return fmt.Errorf("%.60q gives a port for ssh, which a list of hosts cannot pass on: remove it, and set Port in ~/.ssh/config", word)
}
