package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/krping"
)

// completeOptions completes what follows the last comma.
func completeOptions(_ *cobra.Command, _ []string, typed string) (words []string, _ cobra.ShellCompDirective) {
	before := typed[:strings.LastIndex(typed, ",")+1]
	for _, option := range krping.Options() {
		usage := option.Usage
		if end := strings.IndexAny(usage, ",[="); end >= 0 {
			usage = strings.TrimRight(usage[:end+1], ",[")
		}
		if strings.HasPrefix(before+usage, typed) {
			words = append(words, before+usage)
		}
	}
	return words, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
}

func (f sharedFlags) completeDevices(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
	f.device = ""
	set, _ := f.devices() // only a wrong name can fail
	for _, entry := range set.Entries() {
		names = append(names, entry.Name)
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
