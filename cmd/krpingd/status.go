package main

import (
	"cmp"
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/cli"
)

func newStatus() *cobra.Command {
	var mount string
	command := &cobra.Command{
		Use:   "status [flags]",
		Short: "Show the daemon's live sessions, and its mesh",
		Long:  "It is for people: scripts read the files results and metrics. It exits with 1 if there is no daemon to ask.",
		Args:  cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) error {
			status, err := attach.ReadStatus(cmp.Or(mount, os.Getenv("KRPINGD_MOUNT"), defaultMount))
			if errors.Is(err, attach.ErrNoTree) && mount == "" {
				var conn *attach.Conn
				if conn, err = attach.Dial(attach.Request{Op: attach.OpStatus}); err == nil {
					status, err = attach.Receive[attach.Status](command.Context(), conn)
				}
			}
			if err != nil {
				return err
			}
			return cli.WriteStatus(command.OutOrStdout(), status)
		}),
	}
	command.Flags().StringVar(&mount, "mount", "", "ask the daemon that is mounted on `DIR` (default the one on "+defaultMount+", or else any on this host)")
	return command
}
