package doctor

// This file has what the doctor and fabric say about traffic classes.

import (
	"fmt"
	"slices"

	"github.com/krpingd/krpingd/internal/finding"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/probe"
)

// plannedClasses returns the class of this check, followed by those that are still to be checked.
func (r *results) plannedClasses() []host.PlannedClass {
	if r.classes != nil {
		return r.classes
	}
	inUse := r.target.InUse
	for _, end := range r.ends() {
		inUse = slices.Concat(inUse, end.Host.Classes)
	}
	return host.PlanClasses(r.here.Transport, r.target.Classes, inUse)
}

func (r *results) class() host.PlannedClass { return r.plannedClasses()[0] }

// Covered returns a class as the coverage shows it.
func Covered(class host.PlannedClass) finding.CoveredClass {
	return finding.CoveredClass{Name: class.String(), TOS: class.Get(host.TOS), SL: class.Get(host.SL), IsOptional: class.IsOptional}
}

// InClass returns a finding as the fault of one class. It leaves a finding as it is if the class is the default one.
func InClass(f finding.Finding, class host.Class) finding.Finding {
	if class.Kind != "" && f.TOS == nil && f.SL == nil {
		f.TOS, f.SL, f.Text = class.Get(host.TOS), class.Get(host.SL), fmt.Sprintf("%s This was found in %v, and other classes may have the fault too.", f.Text, class)
	}
	return f
}

// InOptionalClass makes a warning of an error that was found in a class that nothing is set up to use.
func InOptionalClass(f finding.Finding, class host.Class) finding.Finding {
	if f.IsError() {
		f = InClass(f, class).As(finding.Warning)
		f.Text += fmt.Sprintf(" No host is set up to use that class. If jobs do use it, give%s to make this an error.", class.Flag())
	}
	return f
}

// ClassNotTested returns the finding for a class that the user has named, and that none of the tested ports has.
func ClassNotTested(class host.Class, hosts []string) finding.Finding {
	cure := finding.NewCure(finding.Here, "It shows the transport of each port", "krpingd devices")
	return finding.New(finding.NotTested, hosts, cure,
		fmt.Sprintf("No port was tested in %v. Ethernet ports take --tos, and InfiniBand ports take --sl.", class))
}

// markClass says which findings concern only the class of the check. Plain IP is sent in the default class, so a fault
// that it shows too is not that of one class.
func (d *diagnosis) markClass() {
	class := d.class()
	inEveryClass := map[finding.Cause]bool{
		finding.Blocked: false, finding.Corruption: false, finding.Unexplained: false, finding.Loss: isConfirmedLoss(d.ipRounds()),
		finding.MTUBlackHole: d.ip != nil && d.ip.hole != nil, finding.BadPath: d.ip != nil && d.ip.good() != probe.AllFlows,
	}
	for i, f := range d.found {
		if isGeneral, mayBeOfClass := inEveryClass[f.Cause]; mayBeOfClass && !isGeneral {
			f = InClass(f, class.Class)
			if class.IsOptional {
				f = InOptionalClass(f, class.Class)
			}
			d.found[i] = f
		}
	}
}
