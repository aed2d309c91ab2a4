package main

import (
	"encoding/json"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/krpingd/krpingd/internal/cli"
	"github.com/krpingd/krpingd/internal/host"
)

func newDevices(shared *sharedFlags) *cobra.Command {
	var all, asJSON bool
	command := &cobra.Command{
		Use:   "devices",
		Short: "List the devices and the DAT adapters that tests can use",
		Args:  cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			adapters, err := shared.adapters(shared.newLog(new(cli.Console).Log))
			if err != nil {
				return err
			}
			if asJSON {
				return json.NewEncoder(command.OutOrStdout()).Encode(host.Devices(adapters.Set))
			}
			lines, absent := adapters.BriefListing()
			if all {
				lines, absent = adapters.Listing(), ""
			}
			if term.IsTerminal(int(os.Stdout.Fd())) {
				lines = slices.Concat(host.LongListing(adapters.Set), lines, []byte(absent))
			} else {
				lines = append(host.Listing(adapters.Set), lines...)
			}
			_, err = command.OutOrStdout().Write(lines)
			return err
		}),
	}
	command.Flags().BoolVar(&all, "all", false, "also list the adapters of dat.conf whose devices are absent")
	command.Flags().BoolVar(&asJSON, "json", false, "print the devices as a JSON array")
	return command
}
