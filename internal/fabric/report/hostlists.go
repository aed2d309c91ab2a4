package report

import (
	"io"
	"slices"
	"strings"

	"github.com/krpingd/krpingd/internal/finding"
)

// writeBadHosts lists the hosts that are at fault on their own. Of a fault that two hosts share, one end may be healthy.
func (r *Report) writeBadHosts(to io.Writer) error {
	isBad := make(map[string]bool)
	for _, f := range r.Findings {
		for _, name := range f.Hosts {
			isBad[name] = isBad[name] || f.IsError() && !f.IsShared
		}
	}
	return r.writeHosts(to, func(h Host) bool { return isBad[h.Name] })
}

// writeGoodHosts lists none if an error has no place at all, because any host may then be its cause.
func (r *Report) writeGoodHosts(to io.Writer) error {
	isUnplaced := slices.ContainsFunc(r.Findings, func(f finding.Finding) bool { return f.IsError() && f.Hosts == nil && f.Place == "" })
	return r.writeHosts(to, func(h Host) bool { return h.State == Passed && !isUnplaced })
}

func (r *Report) writeHosts(to io.Writer, isListed func(Host) bool) error {
	var text strings.Builder
	for _, h := range r.Hosts {
		if isListed(h) {
			text.WriteString(h.Name + "\n")
		}
	}
	_, err := io.WriteString(to, text.String())
	return err
}
