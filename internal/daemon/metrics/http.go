package metrics

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"
)

// These bound what clients can hold, however slow or many they are.
const (
	maxConnections, maxScrapes = 64, 4
	headerLimit, scrapeLimit   = 5 * time.Second, 30 * time.Second
)

// A Server serves /metrics over HTTP.
type Server struct {
	http  *http.Server
	ended chan struct{}
}

// Listen takes a host and port.
func Listen(addr string) (*net.TCPListener, error) {
	if _, _, err := net.SplitHostPort(addr); err != nil {
		return nil, fmt.Errorf("--metrics-addr takes HOST:PORT or :PORT, not %q", addr)
	}
	local, err := net.ResolveTCPAddr("tcp", addr)
	var listener *net.TCPListener
	if err == nil {
		listener, err = net.ListenTCP("tcp", local)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use --metrics-addr: %w", err)
	}
	return listener, nil
}

// Serve takes the listener over. The caller must close the server.
func (m *Metrics) Serve(listener net.Listener) *Server {
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(prometheus.Gatherers{m.registry, process}, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	routes.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	s := &Server{ended: make(chan struct{}), http: &http.Server{
		Handler: routes, MaxHeaderBytes: 16 << 10, ErrorLog: log.New(io.Discard, "", 0),
		ReadTimeout: headerLimit, WriteTimeout: scrapeLimit,
	}}
	go func() {
		defer close(s.ended)
		_ = s.http.Serve(netutil.LimitListener(listener, maxConnections)) // it outlasts a shortage of descriptors
	}()
	return s
}

// Close frees the port, and cuts the scrapes that are under way.
func (s *Server) Close() error {
	err := s.http.Close()
	<-s.ended
	return err
}
