package kdapl

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/krpingd/krpingd/internal/base/osutil"
	"github.com/krpingd/krpingd/verbs"
)

const maxEntries = 4096

// RegistryConfig tells a registry about the machine. Its functions must not call this package.
type RegistryConfig struct {
	// Devices returns the devices that there are now.
	Devices func() []verbs.Device
	// Serving picks the device for an entry that names an interface or an address. By default it
	// is the one whose port has the address, or else the first whose port has a wildcard.
	Serving func(local netip.Addr) (verbs.Device, error)
	// Trace, if set, takes the lines with which the 2005 kDAPL started and met each device.
	Trace func(line string)
}

// A Registry knows the adapters by name. Each port of each device is one, named for the device with
// "a" added for port 1, "b" for port 2 and so on. Entries in the format of dat.conf add more names.
type Registry struct {
	config RegistryConfig

	// mu is never held over a call of a device, whose driver may be stuck.
	mu      sync.Mutex
	entries []entry
	// removed has the names of ports that Remove has hidden.
	removed map[string]bool
	traced  map[string]bool
	open    []*IA
	// opening counts the calls of Open that are under way, by name.
	opening map[string]int
}

// NewRegistry returns a registry with the adapters of the devices, and no entries.
func NewRegistry(config RegistryConfig) *Registry {
	if config.Devices == nil {
		config.Devices = func() []verbs.Device { return nil }
	}
	r := &Registry{config: config, removed: make(map[string]bool), traced: make(map[string]bool), opening: make(map[string]int)}
	tracer(config.Trace).printf("kDAPL: DAPL: Started (dapl_init)")
	return r
}

// Load adds the entries of a dat.conf, and returns an error for each bad line, which names file,
// the line and the field. An entry takes the place of a port with its name. Of several entries with
// one name, the first that can be used counts, and those that say nondefault come last.
func (r *Registry) Load(file string, conf io.Reader) (problems []error) {
	lines, err := osutil.ReadLines(conf)
	if err != nil {
		return []error{ErrInvalidParameter.because("cannot read %s: %w", file, err)}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, line := range lines {
		origin := fmt.Sprintf("%s:%d", file, i+1)
		e, err := parseLine(line, origin)
		if err == nil {
			err = r.insert(e)
		}
		if err != nil && !errors.Is(err, errNoEntry) {
			problems = append(problems, ErrInvalidParameter.because("%s: %w", origin, err))
		}
	}
	return problems
}

var errNoEntry = errors.New("the line has no entry")

func parseLine(line, origin string) (entry, error) {
	fields, err := splitFields(line)
	if err != nil {
		return entry{}, err
	}
	if len(fields) == 0 {
		return entry{}, errNoEntry
	}
	e, err := parseEntry(fields)
	e.origin = origin
	return e, err
}

func (r *Registry) insert(e entry) error {
	if len(r.entries) == maxEntries {
		return noMemory.because("the registry has its limit of %d entries", maxEntries)
	}
	r.entries = append(r.entries, e)
	return nil
}

// Add adds one line of dat.conf, whose name must be new.
func (r *Registry) Add(line string) error {
	e, err := parseLine(line, "added")
	if err != nil {
		return ErrInvalidParameter.because("%w", err)
	}
	_, found := r.find(e.name)
	r.mu.Lock()
	defer r.mu.Unlock()
	if found || slices.ContainsFunc(r.entries, func(other entry) bool { return other.name == e.name }) {
		return ErrProviderAlreadyRegistered.because("there is an adapter %q already", e.name)
	}
	return r.insert(e)
}

// Remove forgets a name, unless an IA of that name is open.
func (r *Registry) Remove(name string) error {
	adapter, found := r.find(name)
	if !found {
		return r.errUnknown(name)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.opening[name] > 0 || slices.ContainsFunc(r.open, func(ia *IA) bool { return ia.adapter.Name == name }):
		return ErrProviderInUse.because("adapter %s is open", name)
	case adapter.Origin == "":
		r.removed[name] = true
	}
	r.entries = slices.DeleteFunc(r.entries, func(e entry) bool { return e.name == name })
	return nil
}

// Adapters lists the adapters as they are now: those of the devices first, and then the entries.
func (r *Registry) Adapters() []Adapter {
	return r.list(func(string) bool { return true })
}

// countOpening keeps Remove from a name while Open is looking into it.
func (r *Registry) countOpening(name string, change int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.opening[name] += change
	if r.opening[name] == 0 {
		delete(r.opening, name)
	}
}

func (r *Registry) find(name string) (Adapter, bool) {
	if found := r.list(func(other string) bool { return other == name }); len(found) > 0 {
		return found[0], true
	}
	return Adapter{}, false
}

func (r *Registry) errUnknown(name string) error {
	var usable []string
	all := r.list(func(string) bool { return true })
	for _, adapter := range all {
		if adapter.Err == nil {
			usable = append(usable, adapter.Name)
		}
	}
	known := strings.Join(usable, ", ")
	if len(usable) == 0 {
		known = "none"
	}
	if absent := len(all) - len(usable); absent > 0 {
		known += fmt.Sprintf(", and %d that cannot be used", absent)
	}
	return nameNotRegistered.because("there is no adapter %.255q; there is %s", name, known)
}

// Usage counts what an open IA holds.
type Usage struct {
	Adapter, Device string
	// EVDs includes the async EVD.
	PZs, EVDs, EPs, PSPs, RSPs, CRs, LMRs, RMRs, SRQs int
}

// Usage lists the open IAs, oldest first.
func (r *Registry) Usage() []Usage {
	r.mu.Lock()
	open := slices.Clone(r.open)
	r.mu.Unlock()
	var usage []Usage
	for _, ia := range open {
		count := func(k kind) int { return int(ia.counts[k].Load()) }
		usage = append(usage, Usage{
			Adapter: ia.adapter.Name, Device: ia.adapter.Device,
			PZs: count(kindPZ), EVDs: count(kindEVD), EPs: count(kindEP), PSPs: count(kindPSP), RSPs: count(kindRSP),
			CRs: count(kindCR), LMRs: count(kindLMR), RMRs: count(kindRMR), SRQs: count(kindSRQ),
		})
	}
	return usage
}
