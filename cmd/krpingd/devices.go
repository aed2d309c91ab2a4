package main

import (
	"encoding/json"
	"os"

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
			out, forPeople := command.OutOrStdout(), term.IsTerminal(int(os.Stdout.Fd()))
			switch {
			case asJSON:
				err = json.NewEncoder(out).Encode(host.Devices(adapters.Set))
			case forPeople && all:
				_, err = out.Write(append(host.LongListing(adapters.Set), adapters.Listing()...))
			case forPeople:
				_, err = out.Write(append(host.LongListing(adapters.Set), adapters.BriefListing()...))
			default:
				_, err = out.Write(append(host.Listing(adapters.Set), adapters.Listing()...))
			}
			return err
		}),
	}
	command.Flags().BoolVar(&all, "all", false, "give each absent adapter a line on a terminal too")
	command.Flags().BoolVar(&asJSON, "json", false, "print the devices as a JSON array")
	return command
}
