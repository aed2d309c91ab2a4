//go:build ibverbs

package ibverbs

// Devices come and go. Each is opened, and retired, on a goroutine of its own, so that a driver that
// is stuck there holds up no other device.

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/verbs/internal/provider"
)

const (
	// scanEvery is how soon a removed device is noticed. Software devices send no event for it, and
	// their removal waits until every process has let go.
	scanEvery = 250 * time.Millisecond
	// openLimit is how long after it began to open a device is waited for. It is then listed with an
	// error until it has opened.
	openLimit = 10 * time.Second
)

// An opening is a device that is being opened.
type opening struct {
	deadline time.Time
	done     chan struct{}
	err      error // once done is closed
}

// withDeviceList calls use with libibverbs's devices, by name, unless it cannot tell what there is.
func withDeviceList(use func(present map[string]*C.struct_ibv_device)) {
	var count C.int
	list, err := C.ibv_get_device_list(&count)
	if list == nil && !errors.Is(err, unix.ENOSYS) {
		return
	}
	present := make(map[string]*C.struct_ibv_device)
	if list != nil {
		defer C.ibv_free_device_list(list)
		for _, found := range unsafe.Slice(list, count) {
			present[C.GoString(C.ibv_get_device_name(found))] = found
		}
	}
	use(present)
}

// refresh retires the devices that have gone, and opens those of names that are new. It returns why
// any of them did not open.
func (p *Provider) refresh(names []string) (failures map[string]error) {
	failures = make(map[string]error)
	if err := loadLibrary(); err != nil {
		for _, name := range names {
			failures[name] = err
		}
		return failures
	}
	awaited := make(map[string]*opening)
	for _, name := range p.scan() {
		if slices.Contains(names, name) {
			awaited[name] = p.beginOpen(name)
		}
	}
	for name, o := range awaited {
		if o != nil {
			failures[name] = o.wait()
		}
	}
	return failures
}

func (p *Provider) openDevices() []*device {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.devices))
}

// scan retires the devices that have gone, and returns the names of those that there are.
func (p *Provider) scan() (names []string) {
	open := p.openDevices() // first, or one that opens after the listing would seem to have gone
	withDeviceList(func(present map[string]*C.struct_ibv_device) {
		for _, d := range open {
			if found := present[d.info.Name]; found == nil || C.krp_device_index(found) != d.index || d.alive.Err() != nil {
				p.beginRetire(d)
			}
		}
		names = slices.Collect(maps.Keys(present))
	})
	return names
}

func (p *Provider) scanUntilStopped() {
	for p.pause(cmp.Or(p.scanEvery, scanEvery)) {
		// A listing is netlink and sysfs traffic, which a NIC's test is spared.
		if !slices.ContainsFunc(p.openDevices(), func(d *device) bool { return d.isSoftware() || d.alive.Err() != nil }) {
			continue
		}
		if err := provider.Catch(func() { p.scan() }); err != nil {
			for _, d := range p.openDevices() {
				d.die(err) // and the next scan retires it
			}
		}
	}
}

// pause waits, and reports whether to go on.
func (p *Provider) pause(d time.Duration) bool {
	select {
	case <-p.stop:
		return false
	case <-time.After(d):
		return true
	}
}

// beginOpen returns what to wait for, or nil if the device is open already or the provider is closed.
func (p *Provider) beginOpen(name string) *opening {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || p.devices[name] != nil {
		return nil
	}
	if o := p.opening[name]; o != nil {
		return o
	}
	if p.stop == nil {
		p.devices, p.opening, p.stop = make(map[string]*device), make(map[string]*opening), make(chan struct{})
	}
	o := &opening{deadline: time.Now().Add(openLimit), done: make(chan struct{})}
	p.opening[name] = o
	p.workers.Go(func() {
		defer close(o.done)
		o.err = errno.Catch(func() error { return p.open(name) })
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.opening, name)
	})
	return o
}

func (o *opening) wait() error {
	select {
	case <-o.done:
		return o.err
	case <-time.After(time.Until(o.deadline)):
		return errno.Errorf(unix.ETIMEDOUT, "its driver has not answered in %v", openLimit)
	}
}

// open returns nil too if the device has gone again.
func (p *Provider) open(name string) error {
	err := p.start()
	if err != nil {
		return err
	}
	var d *device
	withDeviceList(func(present map[string]*C.struct_ibv_device) {
		if found := present[name]; found != nil {
			d, err = openDevice(p, name, found)
		}
	})
	if d == nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.devices) == 0 {
		p.populated, p.depopulate = context.WithCancelCause(context.Background())
	}
	p.devices[name] = d
	return nil
}

// start starts the connection manager and the scans, unless they are running.
func (p *Provider) start() (err error) {
	p.starting.Lock()
	defer p.starting.Unlock()
	if p.cm != nil {
		return nil
	}
	if p.cm, err = startConnectionManager(); err != nil {
		return err
	}
	p.workers.Go(p.scanUntilStopped)
	return nil
}

// beginRetire takes a device off the list, unless another scan has.
func (p *Provider) beginRetire(d *device) {
	p.mu.Lock()
	defer p.mu.Unlock()
	name := d.info.Name
	if p.closed || p.devices[name] != d {
		return
	}
	d.die(errno.Errorf(unix.ENODEV, "device %s was removed", name))
	p.removed = append(p.removed, d)
	delete(p.devices, name)
	if len(p.devices) == 0 {
		p.depopulate(errno.Errorf(unix.ENODEV, "the last device, %s, was removed", name))
	}
	p.workers.Go(func() {
		_ = provider.Catch(func() { p.retire(d) }) // the device has failed already, and Close tries again
	})
}

// retire ends the device's QPs, and closes it once their owners have closed its objects.
func (p *Provider) retire(d *device) {
	d.fail(context.Cause(d.alive))
	for d.close() != nil {
		if !p.pause(scanEvery) {
			return
		}
	}
	p.mu.Lock()
	p.removed = slices.DeleteFunc(p.removed, func(other *device) bool { return other == d })
	p.mu.Unlock()
	// librdmacm has a context of its own, which it drops only when it lists the devices.
	if contexts := C.rdma_get_devices(nil); contexts != nil {
		C.rdma_free_devices(contexts)
	}
}
