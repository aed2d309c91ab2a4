package hostlist

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var (
	section         = regexp.MustCompile(`^\[(\w[\w.-]*)(?::(hosts|vars|children))?\]$`)
	ansibleVariable = regexp.MustCompile(`\sansible_\w+\s*=`)
	// quotedWord also matches a comment, and a quote that is never closed.
	quotedWord = regexp.MustCompile(`#.*|(?:[^\s\p{Zs}"'\\]|\\.|"(?:[^"\\]|\\.)*"|'[^']*')+|["'\\]`)
	// reroutes finds the options of ssh that choose another machine, port or user.
	reroutes = regexp.MustCompile(`(?i:proxy|hostname|\bport\b|\buser\b)|(^|\s)-\w*[FJlp]`)
)

func isOfInventory(n line) bool {
	return section.MatchString(n.text) || ansibleVariable.MatchString(n.text)
}

// An inventory is Ansible's, in its INI form. A host may be named in many groups, and its variables on any of those lines.
type inventory struct {
	list          *list
	hosts, groups map[string]*member
	inOrder       []*member
}

// A member is a host or a group.
type member struct {
	name string
	// line is where it was first named.
	line line
	// address and user are empty unless a variable gives them.
	address, user string
	parents       []*member
	// hasInherited says that user now includes that of the parents.
	hasInherited bool
}

func (l *list) addInventory(lines []line) error {
	inv := inventory{list: l, hosts: make(map[string]*member), groups: make(map[string]*member)}
	everyone := inv.group("all", line{})
	group, kind := inv.group("ungrouped", line{}), ""
	for _, n := range lines {
		var err error
		switch header := section.FindStringSubmatch(n.text); {
		case header != nil:
			group, kind = inv.group(header[1], n), header[2]
		case strings.HasPrefix(n.text, ";"):
		case kind == "vars":
			err = group.setForGroup(n)
		case kind == "children":
			child := inv.group(n.text, n)
			child.join(group)
		default:
			err = inv.addHostLine(n, group)
		}
		if err != nil {
			return n.fail(err)
		}
	}
	for _, host := range inv.inOrder {
		if err := host.inherit(); err != nil {
			return err
		}
		entry, err := withUser(cmp.Or(host.address, host.name), cmp.Or(host.user, everyone.user))
		if err == nil {
			err = l.add(entry)
		}
		if err != nil {
			return host.line.fail(err)
		}
	}
	return nil
}

func (inv *inventory) group(name string, n line) *member {
	if inv.groups[name] == nil {
		inv.groups[name] = &member{name: name, line: n}
	}
	return inv.groups[name]
}

// join leaves out the group "all", whose variables yield to those of every other group.
func (m *member) join(group *member) {
	if group.name != "all" {
		m.parents = append(m.parents, group)
	}
}

func (inv *inventory) addHostLine(n line, group *member) error {
	words := quotedWord.FindAllString(n.whole, -1)
	pattern, _, hasComment := strings.Cut(words[0], "#")
	if hasComment {
		words = words[:1]
	}
	if m := ranks.FindStringSubmatch(pattern); m != nil { // which to Ansible is a port
		if err := checkPort(pattern, m[2]); err != nil {
			return err
		}
		pattern = m[1]
	}
	given, err := readVariables(pattern, words[1:])
	if err != nil {
		return err
	}
	if user, rest, hasUser := strings.Cut(pattern, "@"); hasUser && user != "" {
		if err := given.assign(&given.user, user); err != nil {
			return err
		}
		pattern = rest
	}
	names, err := inv.list.expand(pattern)
	if err != nil {
		return err
	}
	for _, name := range names {
		host := inv.hosts[name]
		if host == nil {
			host = &member{name: name, line: n}
			inv.hosts[name], inv.inOrder = host, append(inv.inOrder, host)
		}
		host.join(group)
		if err := cmp.Or(host.assign(&host.address, given.address), host.assign(&host.user, given.user)); err != nil {
			return err
		}
	}
	return nil
}

// readVariables returns what the words of a host's line say about it.
func readVariables(pattern string, words []string) (*member, error) {
	given := &member{name: pattern}
	for _, word := range words {
		key, value, isVariable := strings.Cut(word, "=")
		var err error
		switch {
		case word[0] == '#':
		case !isVariable:
			err = fmt.Errorf("%.60q is not like NAME=VALUE: a line of an inventory has one host, and then its variables", word)
		case key == "port":
			err = checkPort(word, unquote(value))
		default:
			err = given.set(key, unquote(value))
		}
		if err != nil {
			return nil, err
		}
	}
	return given, nil
}

func (m *member) setForGroup(n line) error {
	key, value, isVariable := strings.Cut(n.text, "=")
	if !isVariable {
		return fmt.Errorf("%.60q is not like NAME=VALUE, and this section is for variables: put hosts under [GROUP]", n.text)
	}
	if err := m.set(strings.TrimSpace(key), unquote(strings.TrimSpace(value))); err != nil {
		return err
	}
	if m.address != "" {
		return errors.New("ansible_host is set for a whole group: set it on the line of each host")
	}
	return nil
}

func unquote(value string) string { return strings.Trim(value, `"'`) }

// set ignores the variables that do not change which machine is meant.
func (m *member) set(key, value string) error {
	word := key + "=" + value
	if lower := strings.ToLower(key); lower != key && strings.HasPrefix(lower, "ansible_") {
		return fmt.Errorf("%.60q has capital letters, so Ansible ignores it: write %.60s, or remove it", word, lower)
	}
	switch key {
	case "ansible_host", "ansible_ssh_host", "ansible_user", "ansible_ssh_user":
		if value == "" || strings.Contains(value, "{") {
			return fmt.Errorf("%.60q is empty or is a template: write the value itself", word)
		}
		if strings.HasSuffix(key, "_user") {
			return m.assign(&m.user, value)
		}
		return m.assign(&m.address, value)
	case "ansible_port", "ansible_ssh_port":
		return checkPort(word, value)
	case "ansible_connection":
		isLocalhost := value == "local" && (m.name == "localhost" || m.name == "127.0.0.1")
		if !isLocalhost && !strings.HasSuffix(value, "ssh") && value != "smart" && value != "paramiko" {
			return fmt.Errorf("%.60q does not reach the host by ssh: remove it, and give --rsh a command that reaches the host", word)
		}
	case "ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args", "ansible_ssh_executable":
		if key == "ansible_ssh_executable" || reroutes.MatchString(value) {
			return fmt.Errorf("%.60q may lead ssh to another machine: remove it, and put its options in ~/.ssh/config or --rsh", word)
		}
	}
	return nil
}

// assign does nothing for an empty value.
func (m *member) assign(field *string, value string) error {
	if value != "" && *field != "" && *field != value {
		return fmt.Errorf("%.60q is given both %.60q and %.60q: keep one of the two", m.name, *field, value)
	}
	*field = cmp.Or(value, *field)
	return nil
}

// inherit gives a member with no user the user of its groups. It visits each group once, even in a cycle.
func (m *member) inherit() error {
	if m.hasInherited || m.user != "" {
		return nil
	}
	m.hasInherited = true
	for _, parent := range m.parents {
		if err := parent.inherit(); err != nil {
			return err
		}
		if m.assign(&m.user, parent.user) != nil {
			return m.line.fail(fmt.Errorf("the groups of %.60q give it both the users %.60q and %.60q: set ansible_user for it",
				m.name, m.user, parent.user))
		}
	}
	return nil
}
