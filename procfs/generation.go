package procfs

// The kernel keeps every name that it has looked up until memory is short, and with it the node here.
// A name that is gone is never looked up again, so a directory of passing names would leak. Telling the
// kernel of each takes a lock that its callers hold, and so could leave a killed server stuck. Instead
// the directory gets a new inode, at which the kernel drops all that was under the old one.

import (
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	maxGoneNames = 256
	sweepEvery   = time.Second
)

// A generation is one inode of a directory, and what the kernel has looked up in it.
type generation struct {
	number uint64

	mu    sync.Mutex
	names map[string]*generation // a file or a link has none
	// recent has the names that were looked up since the last sweep.
	recent    map[string]bool
	gone      int
	nextSweep time.Time
}

// recordLookup notes that the kernel has a name. For a directory it returns the inode, which stays the same for as long as
// it can, since getcwd fails in an old one.
func (d *dirNode) recordLookup(name string, entry Node) *generation {
	// go-fuse's own table never shrinks, and the kernel keeps an old inode in which a file was open.
	for child := range d.Children() {
		d.RmChild(child)
	}
	g := d.generation
	g.sweep(d.dir)
	dir, isDir := entry.(Dir)
	if known := g.get(name); isDir && known != nil {
		known.sweep(dir)
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	known := g.names[name]
	if !isDir {
		known = nil
	} else if known == nil || known.retireIfDue() {
		known = &generation{number: d.server.generation.Add(1)}
	}
	if g.names == nil {
		g.names = map[string]*generation{}
	}
	if g.recent == nil {
		g.recent = map[string]bool{}
	}
	g.names[name], g.recent[name] = known, true
	return known
}

func (g *generation) get(name string) *generation {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.names[name]
}

// sweep counts the names that have gone, and drops them. It calls dir without the lock.
func (g *generation) sweep(dir Dir) {
	var names []string
	var recent map[string]bool
	g.mu.Lock()
	if now := time.Now(); now.After(g.nextSweep) {
		g.nextSweep, names = now.Add(sweepEvery), slices.Collect(maps.Keys(g.names))
		recent, g.recent = g.recent, nil
	}
	g.mu.Unlock()
	for _, name := range names {
		// A directory with no list may have every name that is asked for, so there only use keeps one.
		if dir.List == nil && !recent[name] || dir.Lookup(name) == nil {
			g.mu.Lock()
			delete(g.names, name)
			g.gone++
			g.mu.Unlock()
		}
	}
}

func (g *generation) retireIfDue() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	due := g.gone > maxGoneNames
	if due {
		g.names = nil
	}
	return due
}
