//go:build ibverbs

package ibverbs

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/sysfs"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// A Provider is the kernel's devices. Its zero value is ready for use.
type Provider struct {
	// starting is held while the connection manager starts. It comes before mu.
	starting sync.Mutex
	// cm is set before the first device opens.
	cm *connectionManager
	// workers counts the goroutine that scans, and one for each device that is being opened or retired.
	workers sync.WaitGroup

	// mu is never held over a call of a library, since a stuck driver must not stall other devices.
	mu      sync.Mutex
	closed  bool
	devices map[string]*device
	opening map[string]*opening
	// removed devices stay open until their last object is closed.
	removed []*device
	// populated ends when the last device has gone, and with it each wildcard listener.
	populated  context.Context
	depopulate context.CancelCauseFunc
	// stop is closed to end the workers.
	stop chan struct{}
	// scanEvery replaces the constant in tests.
	scanEvery time.Duration
}

// Devices lists the devices that the kernel has now, by name.
func (p *Provider) Devices() []Entry {
	names := sysfs.Devices()
	if p.isClosed() || len(names) == 0 {
		return nil
	}
	failures := p.refresh(names)
	entries := make([]Entry, len(names))
	for i, name := range names {
		if d := p.named(name); d != nil {
			entries[i] = Entry{Name: name, Device: d}
		} else {
			entries[i] = unusableEntry(name, failures[name])
		}
	}
	return entries
}

func (p *Provider) isClosed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.closed
}

// named returns the open device with that name, or nil.
func (p *Provider) named(name string) *device {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.devices[name]
}

// unusableEntry finds why a device is missing from libibverbs's list, or could not be opened.
func unusableEntry(name string, failure error) Entry {
	entry := func(obstacle Obstacle, why string) Entry {
		return Entry{Name: name, Obstacle: obstacle, Err: errno.Errorf(unix.ENODEV, "cannot open %s: %s", name, why)}
	}
	node := sysfs.Device(name).Node()
	nodes, _ := os.ReadDir("/dev/infiniband")
	switch manager := unix.Access("/dev/infiniband/rdma_cm", unix.R_OK|unix.W_OK); {
	case errors.Is(failure, errNoLibrary):
		return entry(NoLibrary, failure.Error())
	case errors.Is(failure, errNoConnections):
		return entry(NoConnections, failure.Error())
	case len(nodes) == 0:
		return entry(NoModules, "/dev/infiniband is missing: load ib_uverbs and rdma_ucm or, in a container, add --device /dev/infiniband")
	case node != "" && errors.Is(unix.Access("/dev/infiniband/"+node, unix.F_OK), unix.ENOENT):
		return entry(NotGranted, "/dev/infiniband/"+node+" is missing, as in a container that was given other devices")
	case node == "" && sysfs.HasNodes():
		return entry(KernelOnly, "it has no file in /dev/infiniband, so only the kernel can use it")
	case errors.Is(manager, unix.ENOENT):
		return entry(NoModules, "/dev/infiniband/rdma_cm is missing: load the module rdma_ucm")
	case manager != nil || errors.Is(failure, unix.EACCES):
		return entry(NoPermission, "this user may not open the files in /dev/infiniband, whose usual mode is 666")
	case failure != nil:
		return entry("", failure.Error())
	}
	return entry(NoProvider,
		"its user-space driver is missing (package ibverbs-providers), it is being removed, or it was renamed and krpingd needs a restart")
}

// deviceOf returns the device that an id is bound to, or nil.
func (p *Provider) deviceOf(id *cmID) *device {
	name := id.deviceName()
	if name != "" && p.named(name) == nil {
		p.refresh([]string{name})
	}
	return p.named(name)
}

// Serving returns the device that serves an address of this machine, or an ENODEV. For a wildcard
// it returns one that stands for them all, and can only listen.
func (p *Provider) Serving(local netip.Addr) (verbs.Device, error) {
	var usable []*device
	var notes []string
	for _, entry := range p.Devices() {
		if d, ok := entry.Device.(*device); ok {
			usable = append(usable, d)
		} else {
			notes = append(notes, entry.Err.Error())
		}
	}
	if len(usable) > 0 && local.IsUnspecified() {
		return newWildcardDevice(usable), nil
	}
	if len(usable) > 0 {
		if d, _ := p.probe(local); d != nil {
			return d, nil
		}
	}
	for _, d := range usable {
		if err := d.checkAnyAddress(); err != nil {
			notes = append(notes, err.Error())
		}
	}
	return nil, errno.New(unix.ENODEV, strings.Join(append([]string{"no kernel RDMA device serves " + local.String()}, notes...), "; "))
}

// probe asks the kernel which device and port serve an address. Nothing else knows for every
// transport, with VLANs, bonds and IPoIB.
func (p *Provider) probe(local netip.Addr) (*device, int) {
	id, err := p.cm.newID(false)
	if err != nil {
		return nil, 0
	}
	defer id.destroy()
	if id.bind(netip.AddrPortFrom(local, 0)) != nil {
		return nil, 0
	}
	return p.deviceOf(id), id.port()
}

// Close lets go of the devices. Every object on them must be closed first.
func (p *Provider) Close() error {
	p.mu.Lock()
	again, stop := p.closed, p.stop
	p.closed = true
	p.mu.Unlock()
	if again {
		return provider.ErrClosed("provider")
	}
	if stop != nil {
		close(stop)
		p.workers.Wait()
	}
	if p.cm == nil {
		return nil
	}
	var err error
	for _, d := range slices.AppendSeq(p.removed, maps.Values(p.devices)) {
		err = cmp.Or(err, d.close())
	}
	return cmp.Or(err, p.cm.close())
}
