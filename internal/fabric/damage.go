package fabric

import (
	"fmt"
	"slices"
	"time"

	"github.com/krpingd/krpingd/internal/doctor"
	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
)

// This file collects the link errors and the wrong data that are seen under load.

// flaps is the errors that a port's physical link has counted under load.
type flaps struct {
	latest, risen host.LinkErrors
	first, last   time.Time
}

func (p *port) noteLinkErrors(now host.LinkErrors, at time.Time) {
	f := &p.flaps
	if f.latest == nil {
		f.latest, f.risen = p.LinkErrors, make(host.LinkErrors)
	}
	for name, count := range now.Since(f.latest) {
		if len(f.risen) == 0 {
			f.first = at
		}
		f.risen[name], f.last = f.risen[name]+count, at
	}
	if len(now) > 0 {
		f.latest = now
	}
}

func (l *loadedRail) reportFlaps() {
	for _, p := range l.ports {
		if len(p.flaps.risen) == 0 {
			continue
		}
		f := doctor.RisenLinkErrors(p.host.name, p.Endpoint, p.flaps.risen)
		f.Text = fmt.Sprintf("%v has counted errors of its physical link under load: %v. They first rose at %s, and last at %s.",
			p, p.flaps.risen, timeInWords(p.flaps.first), timeInWords(p.flaps.last))
		f.Time = reportTime(p.flaps.first)
		l.findAt(f, p)
	}
}

// noteCorruption remembers the first time at which a watch had wrong data.
func (l *loadedRail) noteCorruption(w *watch, text string, at time.Time) {
	if len(l.corrupted) < mostPlaces {
		l.corrupted = append(l.corrupted, corruption{w, text, at})
	}
}

type corruption struct {
	*watch
	text string
	at   time.Time
}

// reportCorruption names a port only if wrong data came with several of its partners, and no other pair had any.
func (l *loadedRail) reportCorruption() {
	if l.corrupted == nil {
		return
	}
	first := l.corrupted[0]
	f := corruptionFinding(fmt.Sprintf("Data arrived changed under load, on %s. The first was between %v and %v, at %s: %s.",
		finding.Count(len(l.corrupted), "connection"), first.from, first.to, timeInWords(first.at), first.text))
	f.Time = reportTime(first.at)
	common := slices.DeleteFunc([]*port{first.from, first.to}, func(p *port) bool {
		return slices.ContainsFunc(l.corrupted, func(c corruption) bool { return c.from != p && c.to != p })
	})
	if len(common) == 1 {
		f.Cure = f.Cure.NarrowedTo(common[0].host.name)
	}
	f.IsShared = len(common) == 2
	if len(common) == 0 {
		l.findInRail(f)
	} else {
		l.findAt(f, common...)
	}
}
