package devices

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/kdapl"
	"github.com/krpingd/krpingd/verbs"
)

// Adapters is the DAT registry over a Set.
type Adapters struct {
	*kdapl.Registry
	// Set is the devices behind the adapters.
	Set *Set
	// conf is the one that was loaded, less its text.
	conf *Conf
}

// NewAdapters returns a registry of the devices' ports. trace takes its debug lines.
func NewAdapters(set *Set, trace func(line string)) *Adapters {
	a := &Adapters{Set: set}
	a.Registry = kdapl.NewRegistry(kdapl.RegistryConfig{Devices: set.all, Serving: set.serving, Trace: trace})
	return a
}

// An unusable device has a name, and an error for its ports. The registry asks it for nothing else.
type unusable struct {
	verbs.Device
	name string
	why  error
}

func (u unusable) Info() verbs.DeviceInfo       { return verbs.DeviceInfo{Name: u.name} }
func (u unusable) Ports() ([]verbs.Port, error) { return nil, u.why }

func (s *Set) all() []verbs.Device {
	all := slices.Clone(s.Software)
	for _, entry := range s.Kernel.Devices() {
		if entry.Err != nil {
			entry.Device = unusable{name: entry.Name, why: entry.Err}
		}
		all = append(all, entry.Device)
	}
	return all
}

// IsSoftware reports whether a device is one of this program's own.
func (s *Set) IsSoftware(name string) bool {
	return slices.ContainsFunc(s.Software, func(d verbs.Device) bool { return d.Info().Name == name })
}

// serving is for a registry entry that names an interface or an address. A kernel device that has the address comes
// first. Software serves it only if the default names a software device, or the rule of [Set.MayFallBack] allows that.
func (s *Set) serving(local netip.Addr) (verbs.Device, error) {
	device, err := verbs.Device(nil), error(nil)
	if !s.MayFallBack(local) {
		device, err = s.kernelDeviceAt(local)
	}
	switch {
	case device != nil:
		return device, nil
	case s.IsSoftware(s.Default):
		return s.Named(s.Default)
	case err != nil:
		return nil, SuggestSoftware(err, "--device "+s.Software[0].Info().Name)
	}
	return s.Software[0], nil
}

// Default returns the adapter on which to reach addr or, for a wildcard, all those to listen on.
func (a *Adapters) Default(addr netip.Addr) ([]kdapl.Adapter, error) {
	device, err := a.Set.Choose("", addr)
	if err != nil {
		return nil, SuggestSoftware(err, "the adapter "+a.Set.Software[0].Info().Name+"a")
	}
	// The device for a wildcard has the names of all that it stands for.
	names := strings.Split(device.Info().Name, "+")
	ports := slices.DeleteFunc(a.Adapters(), func(port kdapl.Adapter) bool {
		return !slices.Contains(names, port.Device) || port.Name != port.Device+string(rune('a'+port.Port-1))
	})
	if len(ports) == 0 {
		return nil, errno.Errorf(unix.ENODEV, "the registry has no adapter for the default device, %s: name one", device.Info().Name)
	}
	usable := slices.DeleteFunc(slices.Clone(ports), func(port kdapl.Adapter) bool { return port.State != "active" || len(port.Addrs) == 0 })
	if len(usable) == 0 {
		return ports[:1], nil // whose first use will say what is wrong
	}
	if addr.IsUnspecified() {
		return usable, nil
	}
	local := a.Set.sourceFor(addr)
	return usable[max(slices.IndexFunc(usable, func(port kdapl.Adapter) bool { return port.Serves(local) }), 0):][:1], nil
}

// Field returns text as one field of a listing.
func Field(name string) string {
	if strings.ContainsAny(name, ` "`) || escape.Line(name) != name {
		return strconv.Quote(name)
	}
	return name
}

// Listing has one line for each adapter, its name first.
func (a *Adapters) Listing() []byte { return listing(a.Adapters()) }

// BriefListing leaves out the absent adapters if there are several, as there are in a stock dat.conf. note is then a line that counts them.
func (a *Adapters) BriefListing() (lines []byte, note string) {
	all := a.Adapters()
	present := slices.DeleteFunc(slices.Clone(all), func(adapter kdapl.Adapter) bool { return adapter.Err != nil && adapter.Origin != "" })
	absent := len(all) - len(present)
	if absent < 2 {
		return listing(all), ""
	}
	return listing(present), fmt.Sprintf("%d more adapters of %s are absent: --all lists them, and says why\n", absent, Field(a.conf.Path))
}

func listing(adapters []kdapl.Adapter) (text []byte) {
	for _, adapter := range adapters {
		origin := Field(cmp.Or(adapter.Origin, "device"))
		if adapter.Err != nil {
			text = fmt.Appendf(text, "%s from=%s absent: %s\n", Field(adapter.Name), origin, escape.Line(adapter.Err.Error()))
			continue
		}
		text = fmt.Appendf(text, "%s from=%s device=%s port=%d state=%s addrs=%s\n",
			Field(adapter.Name), origin, adapter.Device, adapter.Port, adapter.State, AddrsField(adapter.Addrs))
	}
	return text
}

// Objects has one line for each open adapter.
func (a *Adapters) Objects() (text []byte) {
	for _, u := range a.Usage() {
		text = fmt.Appendf(text, "%s device=%s pz=%d evd=%d ep=%d psp=%d rsp=%d cr=%d lmr=%d rmr=%d srq=%d\n",
			Field(u.Adapter), u.Device, u.PZs, u.EVDs, u.EPs, u.PSPs, u.RSPs, u.CRs, u.LMRs, u.RMRs, u.SRQs)
	}
	return text
}

// AddrsField returns addresses as one field of a listing.
func AddrsField(addrs []netip.Addr) string {
	var texts []string
	for _, addr := range addrs {
		texts = append(texts, addr.String())
	}
	return cmp.Or(strings.Join(texts, ","), "-")
}
