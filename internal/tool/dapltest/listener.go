package dapltest

import (
	"cmp"

	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// An adapterListener is where the clients of one adapter come in.
type adapterListener struct {
	ia        *kdapl.IA
	info      kdapl.IAInfo
	pz        *kdapl.PZ
	requests  *dapl.Events
	listening dapl.Scope
	// spare is ready for the first client.
	spare *serverControl
}

// A serverControl has its objects in two scopes, because the 2005 server made its CR EVD between
// them, which the call trace shows.
type serverControl struct {
	control
	events, endpoint dapl.Scope
}

func (c *serverControl) free() error { return cmp.Or(c.endpoint.Free(), c.events.Free()) }

func (l *adapterListener) open(s *server, scope *dapl.Scope, name string) (err error) {
	if l.ia, err = s.Open(scope, name); err != nil {
		return err
	}
	if l.pz, err = scope.CreatePZ(l.ia); err != nil {
		return err
	}
	c := new(serverControl)
	l.spare = c
	scope.Add(c.events.Free)
	if err := c.CreateDTOEvents(&c.events, l.ia, nil, dapl.Upcall); err != nil {
		return err
	}
	if l.requests, err = scope.CreateEvents(l.ia, 8, kdapl.EVDCR, dapl.Upcall); err != nil {
		return err
	}
	scope.Add(c.endpoint.Free)
	if err := l.createEP(c); err != nil {
		return err
	}
	if err := l.requests.EVD.Resize(maxClients); err != nil {
		return err
	}
	psp, err := l.ia.CreatePSP(kdapl.Qualifier(s.port), l.requests.EVD, kdapl.PSPConsumer)
	if err != nil {
		major, _ := l.ia.Strerror(err)
		s.Printf("DT_cs_Server: dat_psp_create error: %s", major)
		return err
	}
	l.listening.Add(psp.Free)
	scope.Add(l.listening.Free)
	if l.info, err = l.ia.Query(); err != nil {
		return err
	}
	return l.info.AsyncEVD.ModifyUpcall(kdapl.UpcallSingleInstance, func(event kdapl.Event, _ bool) {
		if event.Number == kdapl.IACatastrophic {
			s.quit(event.Err)
		}
	})
}

func (l *adapterListener) createEP(c *serverControl) error {
	if err := c.CreateConnEvents(&c.endpoint, l.ia, dapl.Upcall); err != nil {
		return err
	}
	if err := c.CreateEP(&c.endpoint, l.ia, l.pz, nil); err != nil {
		return err
	}
	c.endpoint.Add(func() error {
		err := c.EP.Disconnect(kdapl.Abrupt)
		if err != nil {
			if _, minor := l.ia.Strerror(err); minor == "DAT_INVALID_STATE_EP_UNCONNECTED" {
				return nil // it had no client
			}
		}
		return err
	})
	return nil
}

// takeControl returns a control, which the caller frees even after an error.
func (l *adapterListener) takeControl() (c *serverControl, err error) {
	c, l.spare = l.spare, nil
	if c == nil {
		c = new(serverControl)
		if err = c.CreateDTOEvents(&c.events, l.ia, nil, dapl.Upcall); err == nil {
			err = l.createEP(c)
		}
	}
	return c, err
}
