package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/hostlist"
)

const lookUpLimit = 3 * time.Second

// A source gives the list of hosts, and remembers the last that was good.
type source struct {
	// One of path and name is set.
	path, name string
	entries    []string
	// seen is the file as it was at the last look. It is read once two looks agree, and then no more.
	seen      os.FileInfo
	isRead    bool
	readError error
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
	} else if s.path, err = filepath.Abs(strings.TrimPrefix(text, "@")); err == nil {
		s.seen, err = statFile(s.path)
	}
	if err == nil && s.path != "" {
		s.entries, err = hostlist.ReadFile(s.path)
		s.isRead = true
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use --mesh: %w", err)
	}
	return s, nil
}

// statFile refuses a pipe, which could be read only once.
func statFile(path string) (os.FileInfo, error) {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a plain file", path)
	}
	return info, err
}

// read returns the last good list along with any error.
func (s *source) read(ctx context.Context, networks []netip.Prefix) ([]string, error) {
	if s.name != "" {
		err := s.lookUp(ctx, networks)
		return s.entries, err
	}
	info, err := statFile(s.path)
	switch {
	case err != nil:
		s.seen, s.readError = nil, err
	case s.seen == nil || !os.SameFile(info, s.seen) || info.Size() != s.seen.Size() || !info.ModTime().Equal(s.seen.ModTime()):
		s.seen, s.isRead = info, false // its writer may not have finished
	case !s.isRead || s.readError != nil: // as after a chmod, which the look does not show
		s.isRead, s.readError = true, s.readFile()
	}
	return s.entries, s.readError
}

func (s *source) readFile() error {
	entries, err := hostlist.ReadFile(s.path)
	if err != nil {
		return err
	}
	last := entries[len(entries)-1]
	cut := slices.IndexFunc(s.entries, func(old string) bool { return strings.HasPrefix(old, last) && !slices.Contains(entries, old) })
	if cut >= 0 && !slices.Contains(s.entries, last) && !s.endsInNewline() {
		return fmt.Errorf("%s seems half written: it ends within the name %s", s.path, s.entries[cut])
	}
	s.entries = entries
	return nil
}

func (s *source) endsInNewline() bool {
	text, _ := os.ReadFile(s.path)
	return strings.HasSuffix(string(text), "\n")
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
