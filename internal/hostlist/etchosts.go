package hostlist

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

func isAddress(word string) bool {
	_, err := netip.ParseAddr(word)
	return err == nil
}

func isName(word string) bool {
	return plainName.MatchString(word) && strings.Trim(word, "0123456789.") != ""
}

// isOfEtcHosts recognises an address that is followed by names.
func isOfEtcHosts(n line) bool {
	_, isRow := hostsOfRow(cellsOf(n))
	return len(n.fields) > 1 && isAddress(n.fields[0]) && all(n.fields[1:], isName) && !isRow
}

// isMachine is false for the lines that every /etc/hosts has, and for the one that clouds add for their metadata service.
func isMachine(addr netip.Addr) bool {
	localNet, metadata := netip.MustParsePrefix("fe00::/9"), netip.AddrFrom4([4]byte{169, 254, 169, 254})
	return addr.IsGlobalUnicast() && !localNet.Contains(addr) || addr.IsLinkLocalUnicast() && addr != metadata
}

// A machine is a line of /etc/hosts.
type machine struct {
	line
	addr  netip.Addr
	names map[string]bool
}

// addEtcHosts takes the first address of each machine. It does not take the name, since on this host that name may lead elsewhere.
func (l *list) addEtcHosts(lines []line) error {
	if len(lines) == 1 || !all(lines, isOfEtcHosts) {
		n := lines[slices.IndexFunc(lines, isOfEtcHosts)]
		return n.fail(fmt.Errorf("%.60q may be one host as in /etc/hosts, or several hosts: "+
			"keep only its address or its name, or put commas between several hosts", n.text))
	}
	known := machines{byName: make(map[string]*machine), byFirstName: make(map[string]*machine)}
	for _, n := range lines {
		m := &machine{line: n, addr: netip.MustParseAddr(n.fields[0]).Unmap(), names: make(map[string]bool)}
		if !isMachine(m.addr) || m.firstName() == "localhost" {
			continue
		}
		isNew, err := known.add(m)
		if isNew {
			err = l.add(m.addr.String())
		}
		if err != nil {
			return n.fail(err)
		}
	}
	return nil
}

func (m *machine) firstName() string { return strings.ToLower(m.fields[1]) }

// machines finds the lines that give another address of the same machine. An alias such as "worker" may be shared by many
// machines, so two lines are compared only if one of them has the other's first name.
type machines struct{ byName, byFirstName map[string]*machine }

func (known machines) add(m *machine) (isNew bool, err error) {
	earlier := known.byName[m.firstName()]
	for _, name := range m.fields[1:] {
		name = strings.ToLower(name)
		m.names[name] = true
		earlier = cmp.Or(earlier, known.byFirstName[name])
	}
	if earlier == nil || earlier.addr == m.addr {
		known.byFirstName[m.firstName()] = m
		for name := range m.names {
			known.byName[name] = cmp.Or(known.byName[name], m)
		}
		return true, nil
	}
	shared := 0
	for name := range m.names {
		if earlier.names[name] {
			shared++
		}
	}
	if shared < min(len(m.names), len(earlier.names)) && earlier.addr.Is4() == m.addr.Is4() {
		return false, fmt.Errorf("%.60q has only some of the names of line %d, so it may be the same machine or another: "+
			"remove one of the two lines, or the name that they share", m.text, earlier.number)
	}
	return false, nil
}
