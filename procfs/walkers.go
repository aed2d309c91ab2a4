package procfs

// Every lookup of a file makes a new inode, so of the threads that look one name up at once the kernel
// lets one win, and has all the others ask again. N threads would take N² requests. But each first asks
// for the directory's permissions, with no lock held, and there a crowd can be made to wait in line.

import (
	"context"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

const (
	maxWalkers = 4
	// After a pause with no lookup, the walkers are taken to have wanted only the directory. On a busy
	// machine they may only be late, so the pause grows with each one that turns up after all.
	minPause, maxPause = 2 * time.Millisecond, 256 * time.Millisecond
	// After maxSteps lookups each with no winner they make way in any case, since some lookups lead to no
	// further request. A limit in time would let in more walkers the slower they get.
	maxSteps = 8
)

// walkers are the threads that are on their way from a directory to a file.
type walkers struct {
	// line is held by the first of those who wait, and left wakes it.
	line, left chan struct{}

	mu       sync.Mutex
	threads  map[uint32]bool
	lastStep time.Time
	pause    time.Duration
	// steps counts the lookups since a walker last came or left.
	steps int
}

func newWalkers() *walkers {
	return &walkers{line: make(chan struct{}, 1), left: make(chan struct{}, 1), threads: map[uint32]bool{}, pause: minPause}
}

func threadOf(request context.Context) uint32 {
	caller, _ := fuse.FromContext(request)
	return caller.Pid
}

// enter returns once the request's thread is a walker, or has been interrupted.
func (w *walkers) enter(request context.Context) {
	thread := threadOf(request)
	if w.has(thread) {
		return
	}
	select {
	case w.line <- struct{}{}:
		defer func() { <-w.line }()
	case <-request.Done():
		return
	}
	for !w.admit(thread) {
		select {
		case <-w.left:
		case <-time.After(minPause):
		case <-request.Done():
			return
		}
	}
}

func (w *walkers) has(thread uint32) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.threads[thread]
}

func (w *walkers) admit(thread uint32) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	if now.Sub(w.lastStep) >= w.pause || w.steps > maxSteps*len(w.threads) {
		clear(w.threads)
		w.pause = max(w.pause/2, minPause)
	}
	if len(w.threads) >= maxWalkers {
		return false
	}
	w.threads[thread], w.lastStep, w.steps = true, now, 0
	return true
}

// step notes a lookup. Its thread counts again if it was taken to have gone, as on a busy machine.
func (w *walkers) step(request context.Context) {
	w.mu.Lock()
	defer w.mu.Unlock()
	thread := threadOf(request)
	if !w.threads[thread] {
		w.pause = min(2*w.pause, maxPause)
	}
	w.threads[thread], w.lastStep = true, time.Now()
	w.steps++
}

func (w *walkers) leave(request context.Context) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if thread := threadOf(request); w.threads[thread] {
		delete(w.threads, thread)
		w.steps = 0
	}
	select {
	case w.left <- struct{}{}:
	default:
	}
}
