// Package rping has the arguments, the output and the exit statuses of rdma-core's rping. The test is
// package krping's ping, which has the same protocol.
package rping

import (
	"cmp"
	"context"
	"net/netip"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/escape"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/inet"
	"github.com/krpingd/krpingd/internal/devices"
	"github.com/krpingd/krpingd/internal/host"
	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/ping"
	"github.com/krpingd/krpingd/krping"
)

// Parse makes a job of a command line. It returns the options that it understood even of a bad one.
func Parse(env ping.Env, words []string) (session.Job, harness.Options, error) {
	options, own, err := harness.TakeOptions(words)
	a, parseErr := parse(own)
	if err = cmp.Or(err, parseErr); err != nil {
		return nil, options, errno.Wrap(unix.EINVAL, err)
	}
	options.IsServer = a.role == krping.Server
	j := &job{env: env, args: a, options: options}
	source, _ := inet.ParseAddr(a.source) // A name is looked up when the job runs.
	return j, options, j.prepare(a.host, source)
}

// A job is one command line.
type job struct {
	env     ping.Env
	args    *args
	options harness.Options
	// test is made again when the job runs, with the addresses that are found then.
	test atomic.Pointer[ping.Job]
}

func (j *job) prepare(host string, source netip.Addr) error {
	test, err := krping.New(j.args.config(&j.options, host, source))
	if err != nil {
		return inFlags(err)
	}
	j.test.Store(&ping.Job{Env: j.env, Test: test, Present: run})
	return nil
}

func (j *job) Progress() session.Progress { return j.test.Load().Progress() }
func (j *job) Latency() *session.Latency  { return j.test.Load().Latency() }

func (j *job) Run(ctx context.Context, s *session.Session) error {
	for _, line := range j.args.trace {
		s.Trace(line)
	}
	host, err := j.serverAddress()
	if err != nil {
		return inFlags(devices.SuggestSoftware(err, j.env.SoftwareNaming()))
	}
	var source netip.Addr
	if j.args.source != "" && j.args.role == krping.Client {
		source, err = inet.LookUp(ctx, "ip", j.args.source, j.options.Timeout)
		if errno.Of(err) == unix.EINVAL {
			s.Log(noSuchHost)
		}
		if err != nil {
			return err
		}
	}
	if err := j.prepare(host, source); err != nil {
		return err
	}
	return j.test.Load().Run(ctx, s)
}

// serverAddress returns -a, unless the command means this host and the test is on a NIC.
// The original then runs through the NIC, and so the address is the NIC's own.
func (j *job) serverAddress() (string, error) {
	a, set := j.args, j.env.Devices
	loopback, isThisHost := a.meansThisHost()
	if !isThisHost || a.host != "" && set.UsesLoopback(a.device) {
		return a.host, nil
	}
	addr, err := host.OwnAddress(set, a.device, loopback)
	return addr.String(), err
}

// run runs a test with rping's output.
func run(ctx context.Context, s *session.Session, test *krping.Test, env krping.Env) error {
	label := "ping data: "
	if test.Status().Role == krping.Server {
		label = "server ping data: "
	}
	env.Data = func(data []byte) { s.Log(label + escape.PeerString(data)) }
	env.Log = func(line string) { s.Warn("rping: " + strings.TrimPrefix(line, "krping: ")) }
	env.Trace = func(line string) {
		if own := debugLine(line); own != "" {
			s.Trace(own)
		}
	}
	err := test.Run(ctx, env)
	if krping.StepOf(err) == krping.StepLookUp && errno.Of(err) == unix.EINVAL {
		s.Log(noSuchHost)
	}
	verdict, _ := harness.Judge(err, context.Cause(ctx), false)
	for _, line := range closingLines(test.Status(), verdict, err) {
		s.Warn(line)
	}
	return inFlags(err)
}

// inFlags makes an error name rping's flags, and not krping's options.
func inFlags(err error) error {
	if err == nil {
		return nil
	}
	return flagsError{err}
}

type flagsError struct{ error }

func (e flagsError) Unwrap() error { return e.error }

func (e flagsError) Error() string {
	return strings.NewReplacer(
		"leave size= off the server", "give both the same -S",
		"timeout= ", "--timeout ", "wait= ", "--wait ", "addr= ", "-a ", "port= ", "-p ", "src= ", "-I ", "same size=", "same -S",
		"addr=", "-a ", "src=", "-I ", "dev=", "--device ", "fault=", "--fault ", "count=", "-C ",
	).Replace(e.error.Error())
}
