package main

import (
	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/cli"
)

func newDevices(shared *sharedFlags) *cobra.Command {
	return &cobra.Command{
		Use:   "devices",
		Short: "List the devices and the DAT adapters that tests can use",
		Args:  cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			adapters, err := shared.adapters(shared.newLog(new(cli.Console).Log))
			if err == nil {
				_, err = command.OutOrStdout().Write(append(adapters.Set.Listing(), adapters.Listing()...))
			}
			return err
		}),
	}
}
