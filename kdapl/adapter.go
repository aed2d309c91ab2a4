package kdapl

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strconv"

	"github.com/krpingd/krpingd/verbs"
)

// An Adapter is a name in a registry, and the port of a device that it stands for.
type Adapter struct {
	Name string
	// Origin is empty for the name that a device gave its port. For an entry it is "FILE:LINE" or "added".
	Origin string
	// Err says why the adapter cannot be opened. The fields below are then not set.
	Err error

	Device string
	Port   int
	// State is that of [verbs.Port].
	State string
	// Addrs are where its service points listen. A wildcard stands for all of its family.
	Addrs []netip.Addr

	device verbs.Device
}

// Serves reports whether local is among the adapter's addresses.
func (a Adapter) Serves(local netip.Addr) bool {
	return slices.ContainsFunc(a.Addrs, func(own netip.Addr) bool {
		return own == local || own.IsUnspecified() && own.Is4() == local.Is4()
	})
}

// portsOf stands for a device that cannot be asked by one adapter with the error.
func portsOf(device verbs.Device) []Adapter {
	name := device.Info().Name
	ports, err := device.Ports()
	if err != nil {
		return []Adapter{{Name: portName(name, 1), Err: err}}
	}
	adapters := make([]Adapter, len(ports))
	for i, port := range ports {
		adapters[i] = Adapter{
			Name: portName(name, port.Number), Device: name, Port: port.Number, State: port.State, Addrs: port.Addrs, device: device,
		}
	}
	return adapters
}

// portName has a number where the letters end. A NIC in switchdev mode has hundreds of ports.
func portName(device string, port int) string {
	if port > 'z'-'a'+1 {
		return device + "p" + strconv.Itoa(port)
	}
	return device + string(rune('a'+port-1))
}

// list returns the adapters with the wanted names. It looks into no others, since asking a kernel
// device takes milliseconds. The caller does not hold the lock.
func (r *Registry) list(wanted func(name string) bool) (adapters []Adapter) {
	r.mu.Lock()
	entries, removed := slices.Clone(r.entries), maps.Clone(r.removed)
	r.mu.Unlock()
	devices := r.config.Devices()
	for _, device := range devices {
		name, someWanted := device.Info().Name, false
		for port := 1; port <= math.MaxUint8 && !someWanted; port++ {
			someWanted = wanted(portName(name, port))
		}
		if someWanted {
			adapters = append(adapters, r.adaptersOf(device)...)
		}
	}
	adapters = slices.DeleteFunc(adapters, func(a Adapter) bool { return !wanted(a.Name) || removed[a.Name] })
	for _, nondefault := range []bool{false, true} { // which counts only where nothing else of its name does
		for _, e := range entries {
			if e.nondefault != nondefault || !wanted(e.name) {
				continue
			}
			switch i := slices.IndexFunc(adapters, func(a Adapter) bool { return a.Name == e.name }); {
			case i < 0:
				adapters = append(adapters, r.resolve(e, devices))
			case adapters[i].Origin == "" && !nondefault || adapters[i].Err != nil:
				adapters[i] = r.resolve(e, devices)
			}
		}
	}
	return adapters
}

// adaptersOf returns the adapters of a device, and traces them the first time.
func (r *Registry) adaptersOf(device verbs.Device) []Adapter {
	name, adapters := device.Info().Name, portsOf(device)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.traced[name] {
		r.traced[name] = true
		trace := tracer(r.config.Trace)
		trace.printf("kDAPL: Inside dapl_add_one called by %s", name)
		for _, adapter := range adapters {
			trace.printf("KDAPL : Added device %s to the registry", adapter.Name)
		}
	}
	return adapters
}

func (r *Registry) resolve(e entry, devices []verbs.Device) Adapter {
	adapter, err := r.portFor(e, devices)
	if err != nil {
		adapter = Adapter{Err: err}
	}
	adapter.Name, adapter.Origin = e.name, e.origin
	return adapter
}

func (r *Registry) portFor(e entry, devices []verbs.Device) (Adapter, error) {
	if i := slices.IndexFunc(devices, func(d verbs.Device) bool { return d.Info().Name == e.where }); i >= 0 {
		for _, port := range portsOf(devices[i]) {
			if port.Err != nil || port.Port == max(e.port, 1) {
				return port, port.Err
			}
		}
		return Adapter{}, fmt.Errorf("device %s has no port %d", e.where, e.port)
	}

	addrs, err := addressesOf(e.where)
	if err != nil {
		return Adapter{}, err
	}
	if r.config.Serving != nil {
		device, err := r.config.Serving(addrs[0])
		if err != nil {
			return Adapter{}, err
		}
		devices = []verbs.Device{device}
	}
	port, found := portServing(addrs[0], devices)
	if !found {
		return Adapter{}, fmt.Errorf("no device serves %v", addrs[0])
	}
	port.Addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return !port.Serves(addr) })
	return port, nil
}

// portServing prefers a port that has the address to one that has a wildcard.
func portServing(local netip.Addr, devices []verbs.Device) (best Adapter, found bool) {
	for _, device := range devices {
		for _, port := range portsOf(device) {
			if slices.Contains(port.Addrs, local) || !found && port.Serves(local) {
				best, found = port, true
			}
		}
	}
	return best, found
}
