package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/cli"
)

func newStatus() *cobra.Command {
	var mount string
	var asJSON bool
	command := &cobra.Command{
		Use:   "status [flags]",
		Short: "Show the daemon's live sessions, and its mesh",
		Long:  "Shows the live sessions and the mesh of a running daemon. The exit status is 1 if there is no daemon to ask.",
		Args:  cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			ctx := command.Context()
			daemon, err := attach.Open(ctx, cmp.Or(mount, os.Getenv("KRPINGD_MOUNT"), defaultMount))
			if errors.Is(err, attach.ErrNoTree) && mount == "" {
				daemon, err = attach.Find(ctx, false)
			}
			if err != nil {
				return err
			}
			defer daemon.Close()
			status, err := attach.StatusOf(ctx, daemon)
			switch {
			case err != nil:
				return err
			case asJSON:
				return json.NewEncoder(command.OutOrStdout()).Encode(status)
			}
			return cli.WriteStatus(command.OutOrStdout(), &status)
		}),
	}
	flags := command.Flags()
	flags.StringVar(&mount, "mount", "",
		"ask the daemon that is mounted on `DIR` (default the one on "+defaultMount+", or else any on this host)")
	flags.BoolVar(&asJSON, "json", false, "print the status as one line of JSON")
	return command
}
