package checks

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// NetworksFlag is the value of --network, which may be repeated.
type NetworksFlag []netip.Prefix

func (*NetworksFlag) String() string { return "" }

// Type names the value in the help.
func (*NetworksFlag) Type() string { return "CIDR" }

// Set adds the networks of one flag.
func (f *NetworksFlag) Set(value string) error {
	for text := range strings.SplitSeq(value, ",") {
		network, err := netip.ParsePrefix(text)
		if err != nil {
			return errors.New("that is not like 192.0.2.0/24 or 2001:db8::/64")
		}
		if i := slices.IndexFunc(*f, network.Overlaps); i >= 0 {
			return fmt.Errorf("it overlaps %v, and an address can be in one only", (*f)[i])
		}
		*f = append(*f, network.Masked())
	}
	return nil
}
