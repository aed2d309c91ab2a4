package checks

// This file chooses the hosts of fabric, and takes the settings of a retest from its report.

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/krpingd/krpingd/internal/fabric"
	"github.com/krpingd/krpingd/internal/fabric/report"
	"github.com/krpingd/krpingd/internal/hostlist"
)

func (f *Fabric) chooseHosts(flags *pflag.FlagSet, allocation string) (err error) {
	list := cmp.Or(f.hosts, allocation)
	if f.retest != "" {
		if err := f.readRetested(flags); err != nil {
			return fmt.Errorf("the report of --retest: %w", err)
		}
		list = cmp.Or(f.hosts, namesIn(f.options.Retested))
	}
	if list == "" {
		return errors.New("give the hosts with --hosts, or run this in a Slurm allocation")
	}
	hosts, err := hostlist.Parse(list)
	if err != nil {
		return fmt.Errorf("the hosts: %w", err)
	}
	if hosts, err = f.exclude(hosts); err != nil {
		return fmt.Errorf("--exclude: %w", err)
	}
	if f.retest != "" {
		if hosts, err = fabric.HostsToRetest(f.options.Retested, hosts); err != nil {
			return fmt.Errorf("%s: %w", f.retest, err)
		}
		// All pairs of so many hosts would take far longer than the earlier run did.
		const manyHosts = 128
		f.options.IsQuick = f.options.IsQuick || f.options.Retested.IsQuick && len(hosts) > manyHosts && !flags.Changed("quick")
	}
	if len(hosts) < 2 {
		return errors.New(`a fabric needs two hosts or more; "krpingd doctor" checks one`)
	}
	f.options.Hosts = hosts
	return nil
}

// namesIn returns a list that begins with a space, so that no name in a report can be taken for @FILE.
func namesIn(r *report.Report) string {
	var list strings.Builder
	for _, h := range r.Hosts {
		list.WriteString(" " + h.Name)
	}
	return list.String()
}

// exclude takes an empty list, because a script may pass on a file of --bad-hosts that has no name in it.
func (f *Fabric) exclude(hosts []string) ([]string, error) {
	if f.excluded == "" {
		return hosts, nil
	}
	names, err := hostlist.Parse(f.excluded)
	if err != nil && !errors.Is(err, hostlist.ErrEmpty) {
		return nil, err
	}
	withoutUser := func(name string) string { return name[strings.IndexByte(name, '@')+1:] }
	isExcluded := make(map[string]bool)
	for _, name := range names {
		isExcluded[withoutUser(name)] = true
	}
	return slices.DeleteFunc(hosts, func(name string) bool { return isExcluded[withoutUser(name)] }), nil
}

// readRetested gives each flag that the user has left out its value from the earlier run. The values are checked as the user's are.
// A report never chooses the launcher, since it may have come from somebody else.
func (f *Fabric) readRetested(flags *pflag.FlagSet) (err error) {
	if f.options.Retested, err = report.ReadFile(f.retest); err != nil {
		return err
	}
	earlier := f.options.Retested
	s := cmp.Or(earlier.Settings, settingsOfRelease01(earlier))
	if !flags.Changed("device") {
		f.options.Device = s.Device
	}
	if !flags.Changed("gpu") && !flags.Changed("no-gpu") {
		f.options.LoadsGPUs, f.options.SkipsGPUs = s.LoadsGPUs, s.SkipsGPUs
	}
	values := map[string][]string{"network": texts(s.Networks), "tos": texts(s.TOS), "sl": texts(s.SL), "load": texts(s.Loads)}
	for name, number := range map[string]float64{"min-gbps": earlier.Bounds.MinGbps, "max-latency-us": earlier.Bounds.MaxLatencyUS, "duration": s.Seconds} {
		if number > 0 {
			values[name] = []string{strconv.FormatFloat(number, 'f', -1, 64)}
		}
	}
	for name, all := range values {
		flag := flags.Lookup(name)
		for i := 0; i < len(all) && !flag.Changed; i++ {
			if err := flag.Value.Set(all[i]); err != nil {
				return fmt.Errorf("it has --%s %q: %w", name, all[i], err)
			}
		}
	}
	if !flags.Changed("min-gbps") {
		f.options.Bounds.MinShare = earlier.Bounds.MinShare
	}
	if f.options.Duration > 0 && f.options.Loads == nil {
		f.options.Loads = report.Patterns()
	}
	return nil
}

func texts[T netip.Prefix | int | report.Pattern](values []T) (all []string) {
	for _, value := range values {
		all = append(all, fmt.Sprint(value))
	}
	return all
}

// settingsOfRelease01 works out the settings of a report that does not store them. Only a software device needs any.
func settingsOfRelease01(r *report.Report) *report.Settings {
	s := new(report.Settings)
	for _, e := range r.Endpoints {
		if e.Device == "" {
			continue
		}
		if e.Device != "roce0" && e.Device != "iwarp0" || s.Device != "" && s.Device != e.Device {
			return new(report.Settings)
		}
		s.Device = e.Device
	}
	for _, e := range r.Endpoints {
		network, err := netip.ParsePrefix(e.Rail)
		if err != nil {
			return &report.Settings{Device: s.Device}
		}
		if !slices.Contains(s.Networks, network) {
			s.Networks = append(s.Networks, network)
		}
	}
	return s
}
