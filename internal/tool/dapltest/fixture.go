package dapltest

import (
	"net/netip"

	"github.com/krpingd/krpingd/internal/session"
	"github.com/krpingd/krpingd/internal/tool/dapl"
	"github.com/krpingd/krpingd/kdapl"
)

// A fixture makes the objects that a limit test or an FFT case depends on, each when it is first needed.
// After a failure it hands out nil, which every call refuses, and err has the first cause.
type fixture struct {
	*dapl.Run
	adapter string
	scope   *dapl.Scope
	err     error

	made struct {
		ia       *kdapl.IA
		pz       *kdapl.PZ
		link     *dapl.Link
		requests *dapl.Events
		buffer   *dapl.Buffer
	}
}

func once[T any](k *fixture, made **T, create func() (*T, error)) *T {
	if *made == nil && k.err == nil {
		object, err := create()
		*made = object
		if k.err == nil {
			k.err = err
		}
	}
	return *made
}

func (k *fixture) ia() *kdapl.IA {
	return once(k, &k.made.ia, func() (*kdapl.IA, error) { return k.Open(k.scope, k.adapter) })
}

func (k *fixture) pz() *kdapl.PZ {
	return once(k, &k.made.pz, func() (*kdapl.PZ, error) { return k.scope.CreatePZ(k.ia()) })
}

func (k *fixture) link() *dapl.Link {
	link := once(k, &k.made.link, func() (*dapl.Link, error) { return k.scope.CreateLink(k.ia(), k.pz(), nil, dapl.Block) })
	if k.err != nil {
		return &dapl.Link{Receives: new(dapl.Events), Requests: new(dapl.Events), Conn: new(dapl.Events)}
	}
	return link
}

// epConfig shares the EVDs of the link.
func (k *fixture) epConfig() kdapl.EPConfig {
	link := k.link()
	return kdapl.EPConfig{PZ: k.pz(), RecvEVD: link.Receives.EVD, RequestEVD: link.Requests.EVD, ConnectEVD: link.Conn.EVD}
}

// requests is an EVD for connection requests.
func (k *fixture) requests() *kdapl.EVD {
	events := once(k, &k.made.requests, func() (*dapl.Events, error) { return k.scope.CreateEvents(k.ia(), 8, kdapl.EVDCR, dapl.Block) })
	if events == nil {
		return nil
	}
	return events.EVD
}

func (k *fixture) buffer() dapl.Buffer {
	buffer := once(k, &k.made.buffer, func() (*dapl.Buffer, error) {
		buffer, err := k.scope.CreateBuffer(k.pz(), 4096, kdapl.LocalRead|kdapl.LocalWrite)
		return &buffer, err
	})
	if buffer == nil {
		return dapl.Buffer{}
	}
	return *buffer
}

// keep has the scope free an object that was made.
func (k *fixture) keep(object interface{ Free() error }, err error) error {
	if err == nil {
		k.scope.Add(object.Free)
	}
	return err
}

// startLocal begins a test that needs no peer, and returns the name of its adapter.
func (j *job) startLocal() (name string, err error) {
	var scope dapl.Scope
	defer scope.Close(&err)
	ia, err := j.OpenFor(&scope, j.adapter, netip.IPv4Unspecified())
	if err != nil {
		return "", err
	}
	info, err := j.Describe(ia)
	j.Update(func(p *session.Progress) { p.State = session.Running })
	j.Session.Ready()
	j.Meter.StartClock()
	return info.Name, err
}
