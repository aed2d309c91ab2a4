package krping

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

// A rationedRequest comes with a device that allocates only so many buffers of a page or more.
type rationedRequest struct {
	verbs.Request
	left *atomic.Int32
}

func (r rationedRequest) Device() verbs.Device { return rationedDevice{r.Request.Device(), r.left} }

type rationedDevice struct {
	verbs.Device
	left *atomic.Int32
}

func (d rationedDevice) Alloc(size int) (verbs.Buffer, error) {
	if size >= 4096 && d.left.Add(-1) < 0 {
		return nil, errno.New(unix.ENOMEM, "the ration is used up")
	}
	return d.Device.Alloc(size)
}

// runAgainstRation runs a client against a standing server that can allocate so many buffers.
func runAgainstRation(t *testing.T, buffers int32, options string) error {
	server, err := Parse("server,persist,addr=127.0.0.1")
	testenv.Must(t, err)
	var left atomic.Int32
	left.Store(buffers)
	ctx, stop := context.WithCancel(testenv.Context(t))
	ready, ended := make(chan struct{}), make(chan error)
	go func() {
		ended <- server.Run(ctx, Env{
			Device: (&spy{Device: iwarp.New(iwarp.Config{})}).choose, Ready: func() { close(ready) },
			Admit: func(r verbs.Request) verbs.Request { return rationedRequest{r, &left} },
		})
	}()
	<-ready
	defer func() {
		stop()
		<-ended
	}()
	return start(t, fmt.Sprintf("client,addr=127.0.0.1,port=%d,count=4,%s", server.Status().Local.Port(), options)).wait()
}

// The pass with no buffer to spare shows that a benchmark uses the very memory that its server has reserved.
func TestAServerWithTooLittleMemoryTellsItsClientWhy(t *testing.T) {
	for options, buffers := range map[string]int32{
		"size=8k": 1, "rlat": 1, "wlat,size=5000": 1, "bw,size=100": 1, "bw,op=read,size=1M": 1, "bw,validate,size=3000": 1, "bw,qps=3": 3,
	} {
		t.Run(options, func(t *testing.T) {
			testenv.Fails(t, runAgainstRation(t, buffers-1, options), unix.ECONNREFUSED, "the ration is used up")
			testenv.Must(t, runAgainstRation(t, buffers, options))
		})
	}
}

func TestARejectionThatIsCutKeepsTheLimitThatItNames(t *testing.T) {
	reasonIn := harness.ReasonIn
	clauses := strings.Repeat("cannot do that: ", 10)
	testenv.Equal(t, "a limit", reasonIn(harness.Rejection(errno.New(unix.EAGAIN, clauses+"over the limit"), 40)),
		"cannot do that: over the limit")
	testenv.Equal(t, "another error", reasonIn(harness.Rejection(errors.New("the sizes differ: "+clauses), 20)), "the sizes differ")
}
