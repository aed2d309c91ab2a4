package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/agent"
	"github.com/krpingd/krpingd/internal/attach"
	"github.com/krpingd/krpingd/internal/base/build"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/fabric/launch"
	"github.com/krpingd/krpingd/internal/rpc"
)

func newFabricAgent(shared *sharedFlags) *cobra.Command {
	return &cobra.Command{
		Use:    launch.AgentCommand + " BUILD [NAME]",
		Short:  "What fabric runs on each host",
		Hidden: true,
		Args:   cobra.RangeArgs(1, 2),
		RunE: action(func(_ *cobra.Command, args []string) error {
			if !build.Own().CanServe(build.ID(args[0])) {
				return fmt.Errorf("this is build %s, and the coordinator needs %s", build.Own(), args[0])
			}
			if len(args) == 1 {
				return nil
			}
			_ = os.WriteFile("/proc/self/comm", []byte("krpingd"), 0) // A copy has no file name that ps could show.
			ctx, stop := untilSignal()
			defer stop()
			return runAgent(ctx, shared, args[1])
		}),
	}
}

// runAgent hands the work to a daemon that holds the port of roce0, if that daemon is of the same build.
func runAgent(ctx context.Context, shared *sharedFlags, name string) error {
	server := rpc.Server{Name: name, MaxCalls: agent.MaxCalls}
	daemon, whyNot := attach.Find(ctx, true)
	if daemon != nil {
		defer daemon.Close()
		server.Handler = agent.Forward(daemon, shared.device)
	} else {
		own := agent.New(shared.prober(devices.NewSet(shared.device, 0)))
		defer own.Close()
		server.Handler = explainTakenPorts(own.Methods(), whyNot)
	}
	return server.Serve(ctx, struct {
		io.ReadCloser
		io.Writer
	}{os.Stdin, os.Stdout})
}

// explainTakenPorts adds to the error for a port that is in use why the daemon, which may hold it, was not given the work.
func explainTakenPorts(methods rpc.Caller, whyNoDaemon error) rpc.Caller {
	return rpc.CallerFunc(func(ctx context.Context, method string, request []byte, limit time.Duration) ([]byte, error) {
		answer, err := methods.Call(ctx, method, request, limit)
		if errors.Is(err, unix.EADDRINUSE) && !errors.Is(whyNoDaemon, attach.ErrNoDaemon) {
			err = fmt.Errorf("%w; %s", err, whyNoDaemon.Error())
		}
		return answer, err
	})
}
