package krping

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
	"github.com/krpingd/krpingd/verbs"
	"github.com/krpingd/krpingd/verbs/iwarp"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A started is a test that runs in the background, on a device that spies on it.
type started struct {
	*Test
	t      *testing.T
	spy    *spy
	cancel context.CancelCauseFunc
	done   chan struct{}
	err    error

	mu    sync.Mutex
	lines []string
}

func start(t *testing.T, command string) *started { return startOn(t, &spy{}, command) }

func startOn(t *testing.T, device *spy, command string) *started {
	t.Helper()
	test, err := Parse(command)
	testenv.Must(t, err)
	if device.Device == nil {
		device.Device = iwarp.New(iwarp.Config{})
	}
	ctx, cancel := context.WithCancelCause(testenv.Context(t))
	s := &started{Test: test, t: t, spy: device, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(s.done)
		s.err = test.Run(ctx, Env{Device: device.choose, Log: s.record, Trace: s.record})
	}()
	t.Cleanup(func() {
		cancel(nil)
		<-s.done
	})
	return s
}

func (s *started) record(line string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lines = append(s.lines, line)
}

func (s *started) wait() error {
	<-s.done
	return s.err
}

// log waits for the end, and returns all that was logged.
func (s *started) log() string {
	<-s.done
	return strings.Join(s.lines, "\n") + "\n"
}

func (s *started) until(what string, reached func(Status) bool) {
	s.t.Helper()
	testenv.Eventually(s.t, what, func() bool {
		select {
		case <-s.done:
			if !reached(s.Status()) {
				s.t.Fatalf("the test ended before %s: %v", what, s.err)
			}
		default:
		}
		return reached(s.Status())
	})
}

// addr waits until a server listens.
func (s *started) addr() netip.AddrPort {
	s.t.Helper()
	s.until("a listener", func(status Status) bool { return status.Local.IsValid() })
	return s.Status().Local
}

func (s *started) clientCommand(options string) string {
	return fmt.Sprintf("client,addr=%v,port=%d,%s", s.addr().Addr(), s.addr().Port(), options)
}

func startPair(t *testing.T, serverOptions, clientOptions string) (server, client *started) {
	t.Helper()
	server = start(t, "server,addr=127.0.0.1,"+serverOptions)
	return server, start(t, server.clientCommand(clientOptions))
}

// startOldPair is startPair with a client that sends no hello.
func startOldPair(t *testing.T, serverOptions, clientOptions string) (server, client *started) {
	t.Helper()
	server = start(t, "server,addr=127.0.0.1,"+serverOptions)
	return server, startOn(t, &spy{privateData: []byte{}}, server.clientCommand(clientOptions))
}

func bothPass(server, client *started) {
	server.t.Helper()
	testenv.Must(server.t, client.wait())
	testenv.Must(server.t, server.wait())
}

// A spy is a real device that records the work posted to it, and may meddle with it.
type spy struct {
	verbs.Device
	lacks verbs.Features
	// privateData, if not nil, replaces a client's hello. An empty one makes it like the module.
	privateData []byte
	// sges is room for a meddler's longer lists.
	sges int
	// meddle may change a request just before it is posted.
	meddle func(*verbs.SendRequest)

	mu      sync.Mutex // a standing server posts from many goroutines
	work    []string
	adverts []advert
}

func (s *spy) choose(string, netip.Addr) (verbs.Device, error) { return s, nil }

func (s *spy) Info() verbs.DeviceInfo {
	info := s.Device.Info()
	info.Features &^= s.lacks
	return info
}

func (s *spy) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	config.MaxSGEs = s.sges
	qp, err := s.Device.CreateQP(config)
	return &spyQP{QP: qp, spy: s}, err
}

func (s *spy) Listen(local netip.AddrPort, options ...verbs.ListenOption) (verbs.Listener, error) {
	listener, err := s.Device.Listen(local, options...)
	return &spyListener{Listener: listener, spy: s}, err
}

type spyListener struct {
	verbs.Listener
	spy *spy
}

func (l *spyListener) Next(ctx context.Context) (verbs.Request, error) {
	request, err := l.Listener.Next(ctx)
	return &spyRequest{Request: request, spy: l.spy}, err
}

type spyRequest struct {
	verbs.Request
	spy *spy
}

func (r *spyRequest) Device() verbs.Device { return r.spy }

func (r *spyRequest) Accept(ctx context.Context, qp verbs.QP, params verbs.ConnParams) (verbs.ConnInfo, error) {
	wrapped, _ := qp.(*spyQP)
	return r.Request.Accept(ctx, wrapped.QP, params)
}

type spyQP struct {
	verbs.QP
	spy *spy
}

func (q *spyQP) Connect(ctx context.Context, route verbs.Route, params verbs.ConnParams) (verbs.ConnInfo, error) {
	if q.spy.privateData != nil {
		params.PrivateData = q.spy.privateData
	}
	return q.QP.Connect(ctx, route, params)
}

func (q *spyQP) PostSend(requests []verbs.SendRequest) (int, error) {
	for i := range requests {
		request := &requests[i]
		if q.spy.meddle != nil && noticeIn(request) != stopRequest { // which comes from another goroutine
			q.spy.meddle(request)
		}
		q.spy.record(request)
	}
	return q.QP.PostSend(requests)
}

func noticeIn(request *verbs.SendRequest) noticeKind {
	if len(request.Local) == 0 {
		return 0
	}
	return decodeNotice(request.Local[0].Bytes).kind
}

func (s *spy) record(request *verbs.SendRequest) {
	const enough = 100
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.work) == enough || noticeIn(request) != 0 {
		return
	}
	name := map[verbs.Opcode]string{
		verbs.OpSend: "Send", verbs.OpSendInvalidate: "SendInv", verbs.OpWrite: "Write", verbs.OpRead: "Read",
		verbs.OpReadInvalidate: "ReadInv", verbs.OpFastRegister: "REG", verbs.OpBind: "BIND", verbs.OpInvalidate: "INV",
	}[request.Op]
	if request.Flags&verbs.Fence != 0 {
		name = "fenced-" + name
	}
	s.work = append(s.work, name)
	if request.Op == verbs.OpSend && len(request.Local[0].Bytes) == messageSize {
		s.adverts = append(s.adverts, decodeAdvert(request.Local[0].Bytes))
	}
}
