package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/inet"
)

const lookUpLimit = 3 * time.Second

// A source gives the list of hosts, and remembers the last that was good.
type source struct {
	// One of file and name is set.
	file    *hostsFile
	name    string
	entries []string
}

// CheckSource returns the error with which Start would refuse a source.
func CheckSource(text string) error {
	_, err := openSource(text)
	return err
}

// openSource leaves a DNS name for later: a Service has no addresses until its first pod runs.
func openSource(text string) (s *source, err error) {
	s = new(source)
	if name, isDNS := strings.CutPrefix(text, "dns:"); isDNS {
		s.name, err = name, inet.CheckHost(name)
	} else {
		err = s.openFile(strings.TrimPrefix(text, "@"))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use --mesh: %w", err)
	}
	return s, nil
}

func (s *source) openFile(path string) error {
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	s.file = &hostsFile{path: path}
	return s.readFile()
}

// read returns the last good list. The error is nil only if that is the list which the source has now.
func (s *source) read(ctx context.Context, networks []netip.Prefix) (_ []string, err error) {
	if s.file != nil {
		err = s.readFile()
	} else {
		err = s.lookUp(ctx, networks)
	}
	return s.entries, err
}

func (s *source) readFile() error {
	entries, err := s.file.read(s.entries)
	if err == nil {
		s.entries = entries
	}
	return err
}

func (s *source) lookUp(ctx context.Context, networks []netip.Prefix) error {
	addrs, err := lookUp(ctx, s.name)
	if err != nil {
		return err
	}
	addrs = within(addrs, networks)
	if slices.ContainsFunc(addrs, netip.Addr.Is4) { // a dual-stack Service has each pod twice
		addrs = slices.DeleteFunc(addrs, netip.Addr.Is6)
	}
	if len(addrs) == 0 {
		return fmt.Errorf("%s has no address in %v", s.name, networks)
	}
	s.entries = nil
	for _, addr := range addrs {
		s.entries = append(s.entries, addr.String())
	}
	return nil
}

// lookUp sorts the addresses, since a name server turns them round.
func lookUp(ctx context.Context, name string) ([]netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, lookUpLimit)
	defer cancel()
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
	if failure, isDNS := errors.AsType[*net.DNSError](err); isDNS { // whose own text has a port that changes
		_, why, _ := strings.Cut(failure.Err, "read: ")
		return nil, fmt.Errorf("cannot look up %s: %s", name, cmp.Or(why, failure.Err))
	}
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs), err
}

// within returns all if there are no networks.
func within(addrs []netip.Addr, networks []netip.Prefix) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool {
		return networks != nil && !slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Contains(addr) })
	})
}
