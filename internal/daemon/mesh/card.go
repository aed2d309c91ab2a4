package mesh

import (
	"errors"
	"net/netip"
	"regexp"
	"slices"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/probe"
	"github.com/krpingd/krpingd/verbs"
)

// A card is what a daemon tells its peers about its host. A card is never changed once it has been made.
type card struct {
	Host string
	// Entries has the entries of the list that lead to this host. Self is the entry that gives the host its place in the ring.
	Self    string
	Entries []string
	// Ports is empty on a software device.
	Ports []cardPort
}

// A cardPort is one port of a NIC.
type cardPort struct {
	// Device is the label of the port's series.
	Device    string
	Transport verbs.Transport
	// Entry is the entry of the list that has an address of this port. It may be empty.
	Entry string `json:",omitempty"`
	// Addrs is empty for an InfiniBand port that has no IP address.
	Addrs []netip.Addr `json:",omitempty"`
	// ByLID is the port's server for connections without IP. It is zero on Ethernet.
	ByLID probe.Contact `json:",omitzero"`
}

// These are the bounds of a card.
const (
	maxCardPorts = 64
	maxPortAddrs = 8
	maxCardBytes = 64 << 10
)

// plainName has no limit of length, because compiling that repeat would add 0.4 ms to the start of every command.
var plainName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.:-]*$`)

// isPlainName reports whether a name is safe in a label and in a command that a user pastes.
func isPlainName(name string) bool {
	const longestHostName = 253
	return len(name) <= longestHostName && plainName.MatchString(name)
}

var errBadCard = errors.New("its description of its ports is not valid")

// check returns an error if a peer's card is out of bounds, or has a name or an address that no real host would send.
func (c *card) check() error {
	isBadAddr := func(addr netip.Addr) bool { return !inet.IsUnicast(addr) || addr.IsLoopback() || addr.Zone() != "" }
	isBadPort := func(p cardPort) bool {
		hasZone := p.ByLID.Addr.Addr().Zone() != "" || p.ByLID.Mailbox.GID.Zone() != ""
		return !isPlainName(p.Device) || len(p.Addrs) > maxPortAddrs || slices.ContainsFunc(p.Addrs, isBadAddr) || hasZone
	}
	if len(c.Ports) > maxCardPorts || len(c.Entries) > maxCardPorts || slices.ContainsFunc(c.Ports, isBadPort) {
		return errBadCard
	}
	return nil
}

// hostName returns the name of the host behind an entry. The card may be nil. The entry is used if the host has no useful name.
func (c *card) hostName(entry string) string {
	if c == nil || !isPlainName(c.Host) || c.Host == "localhost" || c.Host == "localhost.localdomain" {
		return hostOf(entry)
	}
	return c.Host
}

// hasPorts reports whether the card can be used to pair ports. The card may be nil.
func (c *card) hasPorts() bool { return c != nil && len(c.Ports) > 0 }
