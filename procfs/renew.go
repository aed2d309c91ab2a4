package procfs

// The kernel keeps every name that it has looked up until memory is short, and with it the node here.
// A name that is gone is never looked up again, so a directory of passing names would leak. Telling the
// kernel of each takes a lock that its callers hold, and so could leave a killed server stuck. Instead
// the directory gets a new inode, at which the kernel drops all that was under the old one.

import (
	"sync/atomic"
	"time"
)

const (
	maxGoneNames = 256
	renewEvery   = time.Second
)

type renewal struct {
	nextCheck atomic.Int64 // counted from the mount
	successor atomic.Uint64
}

// generationOf keeps a subdirectory's inode for as long as it can, since getcwd fails in an old one.
func (d *dirNode) generationOf(name string) uint64 {
	if known := d.GetChild(name); known != nil {
		if dir, ok := known.Operations().(*dirNode); ok {
			return dir.generation()
		}
	}
	return d.StableAttr().Gen
}

func (d *dirNode) generation() uint64 {
	now, due := int64(time.Since(d.server.mounted)), d.nextCheck.Load()
	if now >= due && d.nextCheck.CompareAndSwap(due, now+int64(renewEvery)) && d.goneNames() > maxGoneNames {
		d.successor.CompareAndSwap(0, d.server.generation.Add(1))
	}
	return max(d.successor.Load(), d.StableAttr().Gen)
}

func (d *dirNode) goneNames() (count int) {
	for name := range d.Children() {
		if d.dir.Lookup(name) == nil {
			count++
		}
	}
	return count
}
