package procfs

import (
	"slices"

	"github.com/moby/sys/mountinfo"
)

// find returns where this server's mount is now.
func (p *mountPoint) find() (path string, found bool) {
	mounts, _ := p.ownMounts()
	if len(mounts) == 0 {
		return "", false
	}
	// The others are bind mounts that someone else made.
	i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == p.path })
	return mounts[max(i, 0)].Mountpoint, true
}

func (p *mountPoint) isGone() bool {
	mounts, err := p.ownMounts()
	return err == nil && len(mounts) == 0
}

func (p *mountPoint) ownMounts() ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Source != p.source, false })
}

// isTaken reports whether any server of this kind, dead or alive, has a mount at the path.
func (p *mountPoint) isTaken() bool {
	mounts, _ := mountinfo.GetMounts(mountinfo.FSTypeFilter(p.fsType))
	return slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == p.path })
}
