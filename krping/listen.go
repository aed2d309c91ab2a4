package krping

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/krpingd/krpingd/internal/base/harness"
	"github.com/krpingd/krpingd/internal/base/timeout"
	"github.com/krpingd/krpingd/verbs"
)

// listening is a server's listener, and those that take its place.
type listening struct {
	*run
	local    netip.AddrPort
	listener verbs.Listener
	// gpu is held open, so that a wrong one fails at once, and no client waits the seconds that a GPU takes to start.
	gpu verbs.GPU
}

func (l *listening) open() error {
	addrs, err := l.lookUp()
	if err != nil {
		return err
	}
	l.local = netip.AddrPortFrom(addrs[0], uint16(l.config.port))
	err = l.listen()
	if errors.Is(err, harness.ErrNoDriver) && l.config.persist {
		l.ready()
		return l.listenAgain(l.stop, err)
	} else if err != nil {
		return err
	}
	if l.config.port == 0 {
		l.log.print(fmt.Sprintf("listening on %v", l.listener.Addr()))
	}
	l.ready()
	return nil
}

func (l *listening) listen() error {
	c := l.config
	device, err := l.run.open(l.local.Addr())
	if err != nil {
		return err
	}
	info := device.Info()
	if _, err := c.modeOn(info); err != nil {
		return err
	}
	if l.gpu == nil {
		if l.gpu, err = l.openGPU(info); err != nil {
			return err
		}
	}
	l.progress.update(func(s *Status) { s.Device = info.Name })
	listener, err := device.Listen(l.local, verbs.ListenWithTOS(c.tos))
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		err = fmt.Errorf("%w; a server's addr= must be one of this machine's, or 0.0.0.0", err)
	}
	if err != nil {
		return atStep(StepBind, err)
	}
	if c.tos != nil && info.Transport == verbs.InfiniBand {
		l.log.warn("tos= does nothing here: on InfiniBand the subnet manager gives both ends the class that the client asks for")
	}
	l.log.trace("rdma_bind_addr successful")
	l.log.trace("rdma_listen")
	l.listener, l.local = listener, netip.AddrPortFrom(l.local.Addr(), listener.Addr().Port())
	l.progress.update(func(s *Status) { s.Local = listener.Addr() })
	return nil
}

func (l *listening) close() { _ = l.listener.Close() }

func (l *listening) closeGPU() {
	if l.gpu != nil {
		_ = l.gpu.Close() // It has no buffer.
	}
}

func (l *listening) awaitFirst() (verbs.Request, error) {
	ctx, cancel := l.config.UntilFirstClient(l.stop, l.listener.Addr())
	defer cancel()
	return l.next(ctx)
}

// next listens anew when a bond has moved the address to another device. A standing server also waits for
// a device that has gone, as in a reload of its driver.
func (l *listening) next(ctx context.Context) (verbs.Request, error) {
	for {
		request, lost := l.listener.Next(ctx)
		if !errors.Is(lost, unix.ENETRESET) && (!errors.Is(lost, unix.ENODEV) || !l.config.persist) {
			return request, lost
		}
		l.close()
		l.progress.update(func(s *Status) { s.Local = netip.AddrPort{} })
		if err := l.listenAgain(ctx, lost); err != nil {
			return nil, err
		}
	}
}

// listenAgain tries until ctx ends, and then fails with the reason why the server is not listening.
func (l *listening) listenAgain(ctx context.Context, why error) error {
	const pause = 250 * time.Millisecond
	l.log.warn(fmt.Sprintf("%v; waiting to listen on %v", why, l.local))
	for err := l.listen(); err != nil; err = l.listen() {
		if timeout.Sleep(ctx, pause) != nil {
			return fmt.Errorf("%w; the last attempt to listen gave: %s", why, err.Error())
		}
	}
	l.log.print(fmt.Sprintf("listening on %v", l.local))
	return nil
}
