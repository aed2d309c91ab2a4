package main

import (
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/krpingd/krpingd/internal/cli"
)

func newDevices(shared *sharedFlags) *cobra.Command {
	var all bool
	command := &cobra.Command{
		Use:   "devices",
		Short: "List the devices and the DAT adapters that tests can use",
		Args:  cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			adapters, err := shared.adapters(shared.newLog(new(cli.Console).Log))
			if err != nil {
				return err
			}
			listing := adapters.Listing
			if !all && term.IsTerminal(int(os.Stdout.Fd())) {
				listing = adapters.BriefListing
			}
			_, err = command.OutOrStdout().Write(append(adapters.Set.Listing(), listing()...))
			return err
		}),
	}
	command.Flags().BoolVar(&all, "all", false, "give each absent adapter a line on a terminal too")
	return command
}
