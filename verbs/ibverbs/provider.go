//go:build ibverbs

package ibverbs

// #cgo LDFLAGS: -libverbs -lrdmacm
// #include "glue.h"
import "C"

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
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

// scanEvery is how soon a removed device is noticed. Software devices send no event for it, and
// their removal waits until every process has let go.
const scanEvery = 250 * time.Millisecond

// A Provider is the kernel's devices. Its zero value is ready for use.
type Provider struct {
	mu      sync.Mutex
	closed  bool
	devices map[string]*device
	// removed devices stay open until their last object is closed.
	removed []*device
	cm      *connectionManager
	// populated ends when the last device has gone, and with it each wildcard listener.
	populated  context.Context
	depopulate context.CancelCauseFunc

	stopScans chan struct{}
	scans     sync.WaitGroup
}

// Devices lists the devices that the kernel has now, by name.
func (p *Provider) Devices() []Entry {
	names := kernelDevices()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || len(names) == 0 {
		return nil
	}
	failures := p.scan(true)
	entries := make([]Entry, len(names))
	for i, name := range names {
		if d := p.devices[name]; d != nil {
			entries[i] = Entry{Name: name, Device: d}
		} else {
			entries[i] = Entry{Name: name, Err: explainUnusable(name, failures[name])}
		}
	}
	return entries
}

// explainUnusable finds why a device is missing from libibverbs's list, or could not be opened.
func explainUnusable(name string, failure error) error {
	cure := "its user-space driver is missing (package ibverbs-providers), it is being removed, or it was renamed and krpingd needs a restart"
	if nodes, _ := os.ReadDir("/dev/infiniband"); len(nodes) == 0 {
		cure = "/dev/infiniband is missing: load ib_uverbs and rdma_ucm or, in a container, add --device /dev/infiniband"
	} else if err := unix.Access("/dev/infiniband/rdma_cm", unix.R_OK|unix.W_OK); errors.Is(err, unix.ENOENT) {
		cure = "/dev/infiniband/rdma_cm is missing: load the module rdma_ucm"
	} else if err != nil || errors.Is(failure, unix.EACCES) {
		cure = "this user may not open the files in /dev/infiniband, whose usual mode is 666"
	} else if failure != nil {
		cure = failure.Error()
	}
	return errno.Errorf(unix.ENODEV, "cannot open %s: %s", name, cure)
}

// scan retires the devices that have gone and, if asked, opens the new ones.
func (p *Provider) scan(openNew bool) (failures map[string]error) {
	var count C.int
	list, err := C.ibv_get_device_list(&count)
	if list == nil && !errors.Is(err, unix.ENOSYS) {
		return nil // which says nothing about the devices
	}
	present := make(map[string]*C.struct_ibv_device)
	if list != nil {
		defer C.ibv_free_device_list(list)
		for _, found := range unsafe.Slice(list, count) {
			present[C.GoString(C.ibv_get_device_name(found))] = found
		}
	}

	for name, d := range p.devices {
		if found := present[name]; found == nil || C.ibv_get_device_index(found) != d.index || d.alive.Err() != nil {
			d.fail(errno.Errorf(unix.ENODEV, "device %s was removed", name))
			p.removed = append(p.removed, d)
			delete(p.devices, name)
			if len(p.devices) == 0 {
				p.depopulate(errno.Errorf(unix.ENODEV, "the last device, %s, was removed", name))
			}
		}
	}
	before := len(p.removed)
	p.removed = slices.DeleteFunc(p.removed, func(d *device) bool { return d.close() == nil })
	if len(p.removed) < before {
		// librdmacm has a context of its own, which it drops only when it lists the devices.
		if contexts := C.rdma_get_devices(nil); contexts != nil {
			C.rdma_free_devices(contexts)
		}
	}

	failures = make(map[string]error)
	for name, found := range present {
		if openNew && p.devices[name] == nil {
			failures[name] = p.open(name, found)
		}
	}
	return failures
}

func (p *Provider) open(name string, found *C.struct_ibv_device) (err error) {
	if p.cm == nil {
		if p.cm, err = startConnectionManager(); err != nil {
			return err
		}
		p.devices, p.stopScans = make(map[string]*device), make(chan struct{})
		p.scans.Go(p.scanUntilStopped)
	}
	d, err := openDevice(p, name, found)
	if err != nil {
		return err
	}
	if len(p.devices) == 0 {
		p.populated, p.depopulate = context.WithCancelCause(context.Background())
	}
	p.devices[name] = d
	return nil
}

func (p *Provider) scanUntilStopped() {
	ticker := time.NewTicker(scanEvery)
	defer ticker.Stop()
	for {
		select {
		case <-p.stopScans:
			return
		case <-ticker.C:
			p.mu.Lock()
			p.scan(false)
			p.mu.Unlock()
		}
	}
}

// deviceOf returns the device that an id is bound to, or nil.
func (p *Provider) deviceOf(id *cmID) *device {
	name := id.deviceName()
	p.mu.Lock()
	defer p.mu.Unlock()
	if name != "" && p.devices[name] == nil && !p.closed {
		p.scan(true)
	}
	return p.devices[name]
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
		return newEveryDevice(usable), nil
	}
	if len(usable) > 0 {
		if d, _ := p.probe(local); d != nil {
			return d, nil
		}
	}
	for _, d := range usable {
		if err := d.checkAnyPort(); err != nil {
			notes = append(notes, err.Error())
		}
	}
	return nil, errno.New(unix.ENODEV, strings.Join(append([]string{"no kernel RDMA device serves " + local.String()}, notes...), "; "))
}

// probe asks the kernel which device and port serve an address. Nothing else knows for every
// transport, with VLANs, bonds and IPoIB.
func (p *Provider) probe(local netip.Addr) (*device, int) {
	id, err := p.cm.newID()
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
	again, cm := p.closed, p.cm
	p.closed = true
	p.mu.Unlock()
	if again {
		return provider.ErrClosed("provider")
	}
	if cm == nil {
		return nil
	}
	close(p.stopScans)
	p.scans.Wait()
	var err error
	for _, d := range slices.AppendSeq(p.removed, maps.Values(p.devices)) {
		err = cmp.Or(err, d.close())
	}
	return cmp.Or(err, cm.close())
}
