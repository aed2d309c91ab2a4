package dapltest

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/errno"
	"github.com/krpingd/krpingd/kdapl"
)

// What all the clients of one server may have at once.
const (
	maxClients      = 256
	maxServerMemory = 2 << 30
	// dataPorts is how many ports after the control port a test may start at.
	dataPorts = 1000
)

// A quota shares out a server's clients, memory and ports.
type quota struct {
	controlPort int

	mu       sync.Mutex
	clients  int
	memory   int64
	nextPort int // counted from the first data port
}

// take is undone by a call with the numbers negated.
func (q *quota) take(clients int, memory int64) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.clients+clients > maxClients:
		return errno.Errorf(unix.EAGAIN, "the server has its limit of %d clients", maxClients)
	case q.memory+memory > maxServerMemory:
		return errno.Errorf(unix.EAGAIN, "the tests that are running leave too little of the server's %d MiB", maxServerMemory>>20)
	}
	q.clients, q.memory = q.clients+clients, q.memory+memory
	return nil
}

// listen finds a run of free ports for a test, and returns the first.
func (q *quota) listen(t dataTest, ports int) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for passed := 0; passed < dataPorts; {
		first := q.controlPort + 1 + q.nextPort
		taken, err := t.listen(first)
		step := ports
		if err != nil {
			step = taken - first + 1
		}
		passed, q.nextPort = passed+min(step, dataPorts-q.nextPort), q.nextPort+step
		if q.nextPort >= dataPorts {
			q.nextPort = 0
		}
		if !errors.Is(err, kdapl.ErrConnQualInUse) {
			return first, err
		}
	}
	return 0, errno.Errorf(unix.EAGAIN, "there are no %d free ports in a row among the %d after port %d", ports, dataPorts, q.controlPort)
}
